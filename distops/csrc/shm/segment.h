// The memory that the members of a communicator share: a Header, a Seat and two Slots for each
// rank, and a Ring for each ordered pair. It starts as zeros, and only the pages in use are ever
// allocated.
#pragma once

#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <bitset>
#include <cstddef>
#include <cstdint>

namespace distops::shm {

constexpr int kMaxRanks = 1024;  // MAX_RANKS in job.py
constexpr size_t kLine = 64;
constexpr size_t kLinePair = 128;  // processors prefetch a line's neighbour
constexpr size_t kPage = 4096;
constexpr size_t kSlotBytes = size_t{1} << 20;
constexpr size_t kTrayBytes = 256 << 10;

enum class Fault : uint32_t { None, Lost, Timeout, Abandoned, Aborted };
enum class Presence : uint32_t { Expected, Attached, Closed, Dead };

using CallName = std::array<char, 24>;

struct alignas(kPage) Header {
  // The rank whose seat describes the first failure, plus one. It is never cleared.
  alignas(kLinePair) std::atomic<uint32_t> witness;
  std::atomic<size_t> chunk_bytes;  // set by the first rank to join
  // Futexes, one for each parity of step: 1 while a rank may be asleep on that step.
  alignas(kLinePair) std::atomic<uint32_t> sleeping[2];
  // Used only by a communicator of two: see pair.h.
  alignas(kPage) char trays[2][kTrayBytes];
};

// Tells a rank that one of its rings has moved.
struct alignas(kLinePair) Bell {
  std::atomic<uint32_t> chimes;  // a futex
  std::atomic<uint32_t> sleepers;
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
  Bell bell;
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

// The bytes on their way from one rank to another, which follow it. The cursors never wrap.
struct Ring {
  alignas(kLinePair) std::atomic<uint64_t> written;
  alignas(kLinePair) std::atomic<uint64_t> read;
  std::atomic<bool> writer_waits;

  char* data() { return reinterpret_cast<char*>(this + 1); }
};

// Rings shrink as ranks multiply, so that those into one rank never pass 4 MiB.
constexpr size_t ring_bytes(int size) {
  return std::min(size_t{256} << 10, std::bit_floor((size_t{4} << 20) / size));
}

constexpr size_t round_up(size_t n, size_t unit) { return (n + unit - 1) / unit * unit; }

// One process's mapping of a segment.
class Segment {
 public:
  static size_t bytes(int size) { return rings_offset(size) + ring_stride(size) * size * size; }

  Segment(int fd, int size);
  ~Segment();
  Segment(const Segment&) = delete;

  Header& header() const { return *reinterpret_cast<Header*>(base_); }
  Seat& seat(int rank) const { return reinterpret_cast<Seat*>(base_ + sizeof(Header))[rank]; }
  Slot& slot(int rank, uint64_t step) const { return slots_[2 * rank + (step & 1)]; }
  Ring& ring(int src, int dst) const {
    return *reinterpret_cast<Ring*>(base_ + rings_offset(size_) +
                                    (dst * size_ + src) * ring_stride(size_));
  }

 private:
  static size_t slots_offset(int size) {
    return sizeof(Header) + round_up(sizeof(Seat) * size, kPage);
  }
  static size_t rings_offset(int size) { return slots_offset(size) + 2 * sizeof(Slot) * size; }
  static size_t ring_stride(int size) { return sizeof(Ring) + ring_bytes(size); }

  const int size_;
  const size_t bytes_;
  char* base_;
  Slot* slots_;
};

}  // namespace distops::shm
