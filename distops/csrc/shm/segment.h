// The memory that the members of a communicator share: a Header, a Seat for each rank, and two
// Slots for each rank. It starts as zeros, and only the pages in use are ever allocated.
#pragma once

#include <pthread.h>

#include <array>
#include <atomic>
#include <bitset>
#include <cstddef>
#include <cstdint>

namespace distops::shm {

constexpr int kMaxRanks = 1024;  // MAX_RANKS in job.py
constexpr size_t kLine = 64;
constexpr size_t kLinePair = 128;  // processors prefetch a line's neighbour
constexpr size_t kPage = 4096;
constexpr size_t kSlotBytes = size_t{1} << 20;

enum class Fault : uint32_t { None, Lost, Timeout, Abandoned, Aborted };
enum class Presence : uint32_t { Expected, Attached, Closed, Dead };

using CallName = std::array<char, 24>;

struct alignas(kPage) Header {
  // The rank whose seat describes the first failure, plus one. It is never cleared.
  alignas(kLinePair) std::atomic<uint32_t> witness;
  // Futexes, one for each parity of step: 1 while a rank may be asleep on that step.
  alignas(kLinePair) std::atomic<uint32_t> sleeping[2];
};

struct alignas(kLinePair) Seat {
  pthread_mutex_t lifeline;
  std::atomic<Presence> presence;
  // The failure that this rank saw. It counts only once Header::witness names this rank.
  Fault fault;
  double waited;
  std::bitset<kMaxRanks> culprits;
  // The last roll call that this rank answered, while the survivors of a loss find each other.
  std::atomic<uint32_t> roll_call;
  // The name of its latest call and when that began. Peers read them only after a timeout.
  alignas(kLinePair) std::atomic<uint64_t> call[sizeof(CallName) / 8];
  std::atomic<double> called_at;
};

// What a rank says of its call beside the data.
struct Claim {
  uint64_t signature;  // must be equal on all ranks
  uint64_t extent;     // the bytes of its longest outgoing piece
  uint64_t layout;     // where only a root knows the result's dtype and shape: their hash, or 0
};

// Steps use a rank's two slots in turn. To reach step s + 2 a rank must have seen all peers post
// s + 1, which they do only when they have finished with the slots of step s.
struct alignas(kPage) Slot {
  std::atomic<uint64_t> step;
  Claim claim;
  char tiny[32];  // shares the first line, so that a small collective moves one line a peer
  alignas(kLinePair) char description[1024];
  alignas(kPage) char data[kSlotBytes];

  char* room_for(size_t bytes) { return bytes <= sizeof(tiny) ? tiny : data; }
};

constexpr size_t round_up(size_t n, size_t unit) { return (n + unit - 1) / unit * unit; }

// One process's mapping of a segment.
class Segment {
 public:
  static size_t bytes(int size) { return slots_offset(size) + 2 * sizeof(Slot) * size; }

  Segment(int fd, int size);
  ~Segment();
  Segment(const Segment&) = delete;

  Header& header() const { return *reinterpret_cast<Header*>(base_); }
  Seat& seat(int rank) const { return reinterpret_cast<Seat*>(base_ + sizeof(Header))[rank]; }
  Slot& slot(int rank, uint64_t step) const { return slots_[2 * rank + (step & 1)]; }

 private:
  static size_t slots_offset(int size) {
    return sizeof(Header) + round_up(sizeof(Seat) * size, kPage);
  }

  const size_t bytes_;
  char* base_;
  Slot* slots_;
};

}  // namespace distops::shm
