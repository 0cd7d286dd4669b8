// The sizes at which the algorithms change what they do. None of them changes a result.
#pragma once

#include <algorithm>
#include <vector>

#include "shm/caches.h"
#include "shm/segment.h"

namespace distops::shm {

// What a rank stages in one step. Two chunks, and the data that streams past them, fit a core's
// second-level cache; smaller ones measured slower for the steps that they add. Cores may differ,
// so the algorithms go by Channel::chunk_bytes(), which is this on the first rank to join.
inline size_t best_chunk_bytes() {
  return std::clamp<size_t>(std::bit_floor(caches().second_level / 4), 128 << 10, kSlotBytes / 2);
}

// One of `lanes` equal parts of a chunk. With many lanes the chunk grows, up to the whole slot, so
// that steps do not become tiny.
constexpr size_t lane_bytes(size_t chunk, int lanes) {
  const size_t lane = std::max<size_t>(chunk / lanes, 16 << 10);
  return std::min(lane, kSlotBytes / lanes) / kLine * kLine;
}

// Up to here every rank folds everything, in one step; past it each folds a share, in two.
constexpr size_t fold_everything_limit(int size) {
  return size == 2 ? 16 << 10 : (64 << 10) / size / kLine * kLine;
}

// From here on the operands and results of two ranks fill the last cache, so a result is written
// past it. Each rank decides that for itself.
inline size_t stream_bytes() {
  return std::clamp<size_t>(caches().last_level / 4, 1 << 20, 32 << 20);
}

// How a piece is cut for staging.
struct Chunks {
  size_t first_bytes, later_bytes;

  // Where data goes one way, the first chunk is short and several more follow, so that receivers
  // copy while the sender does. The first does not depend on `longest`.
  static Chunks of(size_t most, size_t longest, bool is_one_way) {
    if (!is_one_way) return {most, most};
    const size_t first = std::min(kFirstChunkBytes, most);
    return {first, std::clamp(std::bit_floor(longest / 8), first, most)};
  }
  Range first() const { return {0, first_bytes}; }
  Range after(Range now) const { return {now.at + now.bytes, later_bytes}; }

  static constexpr size_t kFirstChunkBytes = 32 << 10;
};

// A peer may read a piece in its owner's private memory, where the system allows it. That saves a
// copy but pins each page, and until pages are huge it is slower than two ranks that both copy. So
// it serves only large pieces of an alltoall, and sends whose owner has better things to do.
constexpr size_t kSingleCopyBytes = 4 << 20, kSingleCopySendBytes = 2 << 20;

// Whether two ranks take the algorithms of pair.h. Benchmarks turn them off, to time the others.
inline bool uses_pair_algorithms = true;

inline bool streams_result(size_t bytes) { return bytes >= stream_bytes(); }

inline std::vector<size_t> thresholds(int size) {
  const size_t chunk = best_chunk_bytes(), lane = lane_bytes(chunk, size);
  std::vector<size_t> all{kTinyBytes, kLongWorkBytes, fold_everything_limit(size), chunk,
                          lane,       lane * size,    Chunks::kFirstChunkBytes};
  std::sort(all.begin(), all.end());
  all.erase(std::unique(all.begin(), all.end()), all.end());
  return all;
}

}  // namespace distops::shm
