#include "shm/region.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <mutex>
#include <system_error>

#include "shm/segment.h"

namespace distops::shm {
namespace {

constexpr size_t kHugePage = 2 << 20;
constexpr int kCollapse = 25;  // MADV_COLLAPSE, which older C libraries do not name

// The regions that this process made and still has, by the address of its part.
struct Registry {
  struct Entry {
    const Region* region;
    bool forked = false;  // a child may be using the part
  };
  std::mutex mutex;
  std::map<const char*, Entry, std::greater<>> entries;
  std::map<uint64_t, const Region*> by_id;
};

Registry& registry();

void before_fork() {
  registry().mutex.lock();
  for (auto& [data, entry] : registry().entries) entry.forked = true;
}

void in_parent() { registry().mutex.unlock(); }

void in_child() {
  registry().entries.clear();
  registry().by_id.clear();
  registry().mutex.unlock();
}

// Never destroyed, since a thread may drop an array while the process ends.
Registry& registry() {
  static Registry* const only = (pthread_atfork(before_fork, in_parent, in_child), new Registry);
  return *only;
}

size_t page_for(size_t bytes) { return bytes >= kHugePage ? kHugePage : getpagesize(); }
size_t stride_for(size_t bytes) { return round_up(bytes, page_for(bytes)); }

[[noreturn]] void fail(int error) { throw std::system_error(error, std::generic_category()); }

char* map_aligned(int fd, size_t bytes, size_t alignment) {
  void* const found =
      mmap(nullptr, bytes + alignment, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (found == MAP_FAILED) fail(errno);
  char* const room = static_cast<char*>(found);
  const size_t lead = -reinterpret_cast<uintptr_t>(room) % alignment;
  if (mmap(room + lead, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) ==
      MAP_FAILED) {
    const int error = errno;
    munmap(room, bytes + alignment);
    fail(error);
  }
  if (lead) munmap(room, lead);
  munmap(room + lead + bytes, alignment - lead);
  return room + lead;
}

}  // namespace

Region::Region(int fd, uint64_t id, int part, int parts, size_t bytes)
    : id_(id),
      bytes_(bytes),
      offset_(part * stride_for(bytes)),
      mapped_bytes_(parts * stride_for(bytes)) {
  while (const int error = posix_fallocate(fd, offset_, bytes)) {
    if (error != EINTR) fail(error);
  }
  base_ = map_aligned(fd, mapped_bytes_, page_for(bytes));
  // NumPy's own large arrays get huge pages, and shared memory only on request. It may be refused.
  if (bytes >= kHugePage) madvise(data(), bytes / kHugePage * kHugePage, kCollapse);
  const std::lock_guard lock(registry().mutex);
  registry().entries[data()] = {this};
  registry().by_id[id] = this;
}

Region::~Region() {
  std::unique_lock lock(registry().mutex);
  const auto entry = registry().entries.extract(data());
  registry().by_id.erase(id_);
  lock.unlock();
  // The file lasts until the last rank unmaps it, but this part can go now.
  if (entry && !entry.mapped().forked) madvise(data(), stride_for(bytes_), MADV_REMOVE);
  munmap(base_, mapped_bytes_);
}

Place Region::place_of(const char* data, size_t bytes) {
  Registry& all = registry();
  const std::lock_guard lock(all.mutex);
  const auto below = all.entries.lower_bound(data);
  if (below == all.entries.end()) return {};
  const Region& region = *below->second.region;
  if (data + bytes > region.data() + region.bytes_) return {};
  return {region.id_, static_cast<uint64_t>(data - region.base_)};
}

std::shared_ptr<const char> Region::find(Place place) {
  Registry& all = registry();
  const std::lock_guard lock(all.mutex);
  const auto found = all.by_id.find(place.region);
  auto region = found == all.by_id.end() ? nullptr : found->second->weak_from_this().lock();
  if (!region) return nullptr;
  const char* const data = region->base_ + place.offset;
  return {std::move(region), data};
}

}  // namespace distops::shm
