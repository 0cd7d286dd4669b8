// The memory behind comm.empty: one file with a part for each of a host's ranks, all of which map
// the whole. It belongs to no channel, so it serves any of them and outlives them all.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace distops::shm {

// Where some bytes lie, in terms that hold in every process.
struct Place {
  uint64_t region = 0;  // 0 for private memory
  uint64_t offset = 0;
};

// One process's mapping of a region. It must be owned by a shared_ptr.
class Region : public std::enable_shared_from_this<Region> {
 public:
  // Reserves part number `part`, so that no later access can fail. `id` is not 0, and is equal
  // among those who map this file and nowhere else. Throws std::system_error.
  Region(int fd, uint64_t id, int part, int parts, size_t bytes);
  ~Region();
  Region(const Region&) = delete;

  char* data() const { return base_ + offset_; }
  size_t bytes() const { return bytes_; }

  // Finds bytes that lie wholly in one of this process's own parts.
  static Place place_of(const char* data, size_t bytes);
  // Where a peer's bytes lie here, and stay while the pointer lives. Null if this process does not
  // map them.
  static std::shared_ptr<const char> find(Place place);

 private:
  const uint64_t id_;
  const size_t bytes_, offset_, mapped_bytes_;
  char* base_;
};

}  // namespace distops::shm
