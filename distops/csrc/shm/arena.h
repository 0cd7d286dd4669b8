// One file for a communicator and all the groups that are made from it: a record of each process,
// and then the segments. So a group needs no file, socket or thread of its own, and can often have
// the segment of one that was closed, which all its members still map.
#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <optional>

#include "shm/liveness.h"

namespace distops::shm {

class Arena {
 public:
  // A mapped segment.
  struct Mapping {
    size_t offset;
    int size;
    std::shared_ptr<char> base;
  };

  // Of the file, with its first segment, which is for all the processes.
  static size_t bytes(int processes);

  // Keeps a duplicate of `fd`. Throws std::system_error, as do all that map.
  Arena(int fd, int process, int processes, size_t chunk_bytes);
  ~Arena();
  Arena(const Arena&) = delete;

  bool inherited_by_fork() const { return generation_ != fork_generation; }
  size_t chunk_bytes() const { return header().chunk_bytes; }
  Presence presence(int process) const { return record(process).liveness.probe(); }

  Mapping first_segment();
  // Returns a blank segment, which `find` then gives the others. None while too many are on offer.
  std::optional<Mapping> offer(uint64_t key, int size);
  void withdraw(uint64_t key);
  std::optional<Mapping> find(int process, uint64_t key, int size);
  // Each of a segment's users calls this once.
  void release(const Mapping& mapping);

  // Copies from another process's private memory, which the system may refuse.
  bool may_read() const { return !header().reading_is_refused.load(std::memory_order_relaxed); }
  bool read(int process, uint64_t address, const Piece& to);

 private:
  struct ArenaHeader {
    std::atomic<size_t> chunk_bytes;  // set by the first to join
    std::atomic<size_t> grown;        // past the first segment
    std::atomic<bool> reading_is_refused;
  };
  struct Offer {
    std::atomic<uint64_t> key, offset;
  };
  struct alignas(kLinePair) Process {
    Liveness liveness;
    // A pid means another process in another namespace, so a reader first checks the token.
    pid_t pid;
    uint64_t token, token_address;
    Offer offers[8];  // as many threads may be forming groups at once
  };

  static size_t records_bytes(int processes);
  ArenaHeader& header() const { return *reinterpret_cast<ArenaHeader*>(records_.get()); }
  Process& record(int process) const {
    return reinterpret_cast<Process*>(records_.get() + kLinePair)[process];
  }
  std::shared_ptr<char> map(size_t offset, size_t bytes) const;
  Mapping mapping_at(size_t offset, int size);
  Mapping blank_segment(int size);
  bool read_contiguous(int process, uint64_t address, char* to, size_t bytes) const;

  const unsigned generation_ = fork_generation;
  const int process_, processes_;
  const std::unique_ptr<int, void (*)(int*)> fd_;
  const std::shared_ptr<char> records_;
  uint64_t token_;
  std::vector<std::atomic<bool>> is_verified_;

  std::mutex mutex_;
  std::deque<Mapping> recent_;                     // released here, the newest last
  std::map<int, std::deque<size_t>> reclaimable_;  // by size: made here, and released here
};

}  // namespace distops::shm
