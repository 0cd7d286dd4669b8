// The memory that the members of a communicator share. A little of it says who has done what: a
// SegmentHeader, and a Control for each rank. The rest is staging: two slots for each rank, a Ring
// for each ordered pair, and room for each rank's report of a failure. It starts as zeros, and only
// the pages in use are ever allocated.
#pragma once

#include <atomic>
#include <bit>
#include <bitset>

#include "transport/transport.h"

namespace distops::shm {

constexpr int kMaxRanks = 1024;  // MAX_RANKS in job.py
constexpr size_t kLine = 64;
constexpr size_t kLinePair = 128;  // processors prefetch a line's neighbour
constexpr size_t kPage = 4096;
constexpr size_t kLargestPage = 64 << 10;  // that a processor may map files by
constexpr size_t kSlotBytes = size_t{1} << 20;
constexpr size_t kTinyBytes = 32;
constexpr size_t kReportBytes = 128 << 10;
constexpr size_t kPairBufferBytes = 256 << 10;
static_assert(kSlotBytes <= kScratchBytes);

enum class Fault : uint32_t { None, Lost, Timeout, Abandoned, Aborted, Deadlock };
// Only Python ever says Shrinking: see transport/shm/survivors.py.
enum class Presence : uint32_t { Expected, Attached, Closed, Dead, Shrinking };

struct SegmentHeader {
  // The members that have not let go of it, plus one until the last of them has cleared it.
  alignas(kLinePair) std::atomic<uint32_t> users;
  int maker;  // the process that may use it again, plus one
  // The rank whose Control describes the first failure, plus one. It is never cleared.
  alignas(kLinePair) std::atomic<uint32_t> witness;
  // Futexes, one for each parity of step: 1 while a rank may be asleep on that step.
  alignas(kLinePair) std::atomic<uint32_t> sleeping[2];
};

// Wakes a rank that sleeps until one of its rings moves.
struct alignas(kLinePair) Doorbell {
  std::atomic<uint32_t> rings;     // a futex
  std::atomic<uint32_t> sleepers;  // 1 while one of its threads may be asleep
  std::atomic<bool> has_mail;      // a message was sent to it, and it has not looked to close since
};

// The first line of a slot, so that a small collective moves one line a peer.
struct alignas(kLinePair) Post {
  std::atomic<uint64_t> step;  // twice its number, plus one for an offer: see direct.h
  Header header;
  char tiny[kTinyBytes];
};

// Steps use a rank's two slots in turn. To reach step s + 2 a rank must have seen all peers post
// s + 1, which they do only when they have finished with the slots of step s.
struct Slot {
  Post& post;
  char* data;

  char* room_for(size_t bytes) const { return bytes <= kTinyBytes ? post.tiny : data; }
};

struct alignas(kLinePair) Control {
  Post posts[2];
  std::atomic<Presence> presence;
  // The last round that this rank answered, while the survivors of a loss find each other.
  std::atomic<uint32_t> round;
  // The failure that this rank saw. It counts only once SegmentHeader::witness names this rank.
  Fault fault;
  double waited;
  size_t report_bytes;
  std::bitset<kMaxRanks> culprits;
  // The name of its latest call and when that began. Peers read them only after a timeout.
  alignas(kLinePair) std::atomic<uint64_t> call[sizeof(CallName) / 8];
  std::atomic<double> called_at;
  Doorbell doorbell;
};

// The next stretch of the bytes that go from one rank to another: some here, then some in the
// ring's data. A short message is one cell, so the reader polls the very line that it needs.
struct alignas(kLine) Cell {
  std::atomic<uint32_t> number;                  // counted from 1
  uint32_t here : 7, rewinds : 1, in_data : 20;  // `rewinds` puts that data at the ring's start
  uint32_t buffer : 4;  // if the data is in one of the pair's buffers, its number plus one
  char bytes[kLine - 8];
};

// What the reader tells the writer, which looks only when it runs out of room. Cells, data
// and half of the pair's buffers follow.
struct alignas(kLinePair) Ring {
  std::atomic<uint32_t> cells_read;
  std::atomic<uint32_t> data_read;
  std::atomic<uint32_t> answers;  // twice the count of messages by reference, plus one if refused
};

// Rings shrink as ranks multiply, so that the data of those into one rank never passes 4 MiB.
constexpr size_t ring_bytes(int size) {
  return std::min(size_t{1} << 20, std::bit_floor((size_t{4} << 20) / size));
}
constexpr size_t ring_cells(int size) {
  return std::min(ring_bytes(size) / 4, size_t{64} << 10) / sizeof(Cell);
}
constexpr int kRingBuffers = 7;
constexpr size_t ring_buffer_bytes(int size) { return ring_bytes(size) / 64; }

// Where the parts of a mapped segment lie.
class Segment {
 public:
  static constexpr size_t control_bytes(int size) {
    return sizeof(SegmentHeader) + sizeof(Control) * size;
  }
  static constexpr size_t staging_offset(int size) {
    return round_up(control_bytes(size), kLargestPage);
  }
  static constexpr size_t bytes(int size) {
    return round_up(reports_offset(size) + kReportBytes * size, kLargestPage);
  }

  Segment(char* base, int size) : size_(size), base_(base), slots_(base + slots_offset(size)) {}

  SegmentHeader& header() const { return *reinterpret_cast<SegmentHeader*>(base_); }
  Control& control(int rank) const { return reinterpret_cast<Control*>(&header() + 1)[rank]; }
  Slot slot(int rank, uint64_t step) const {
    return {control(rank).posts[step & 1], slots_ + (2 * rank + (step & 1)) * kSlotBytes};
  }
  // Used only by a communicator of two: see pair.h.
  char* pair_buffer(int which) const { return slots_ - (1 + which) * kPairBufferBytes; }
  Ring& ring(int src, int dst) const {
    return *reinterpret_cast<Ring*>(base_ + rings_offset(size_) +
                                    (dst * size_ + src) * ring_stride(size_));
  }
  char* report(int rank) const { return base_ + reports_offset(size_) + rank * kReportBytes; }

 private:
  // Off the start of a page, which is where large arrays begin: see copy_string in loops/copy.cpp.
  static constexpr size_t slots_offset(int size) {
    return staging_offset(size) + kPage / 2 + 2 * kPairBufferBytes;
  }
  static constexpr size_t rings_offset(int size) {
    return slots_offset(size) + 2 * kSlotBytes * size;
  }
  static constexpr size_t ring_stride(int size) {
    return sizeof(Ring) + ring_cells(size) * sizeof(Cell) + ring_bytes(size) +
           kRingBuffers * ring_buffer_bytes(size);
  }
  static constexpr size_t reports_offset(int size) {
    return rings_offset(size) + ring_stride(size) * size * size;
  }

  int size_;
  char *base_, *slots_;
};

}  // namespace distops::shm
