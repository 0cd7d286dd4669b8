// The sizes at which the pumps change what they do. None of them changes a result.
#pragma once

#include <algorithm>
#include <vector>

#include "shm/segment.h"

namespace distops::shm {

// Below this a call keeps the GIL unless it has to wait.
constexpr size_t kLongWorkBytes = 16 << 10;

// What a rank stages in one step. Two chunks, and the data that streams past them, fit a core's
// second-level cache; smaller ones measured slower for the steps that they add.
constexpr size_t kChunkBytes = 256 << 10;

// One of `lanes` equal parts of a chunk. With many lanes the chunk grows, up to the whole slot, so
// that steps do not become tiny.
constexpr size_t lane_bytes(int lanes) {
  const size_t lane = std::max<size_t>(kChunkBytes / lanes, 16 << 10);
  return std::min(lane, kSlotBytes / lanes) / kLine * kLine;
}

// Up to here every rank folds everything, in one step; past it each folds a share, in two. A pair
// changes over early, because its shares travel both ways in the same cache lines.
constexpr size_t fold_everything_limit(int size) {
  return size == 2 ? 2 << 10 : (64 << 10) / size / kLine * kLine;
}

// A result of this size would leave the cache before anybody read it, so it is written past it.
constexpr size_t kStreamBytes = 32 << 20;

// A pair's first chunk is short, and a piece has several more, so that where data goes only one way
// the receiver copies while the sender does.
constexpr size_t kFirstTradeBytes = 32 << 10;
inline size_t trade_bytes(size_t longest) {
  const size_t most = std::clamp(lane_bytes(1), kFirstTradeBytes, kTrayBytes);
  return std::clamp(std::bit_floor(longest / 8), kFirstTradeBytes, most);
}

inline bool streams_result(size_t bytes) { return bytes >= kStreamBytes / 4; }

inline std::vector<size_t> thresholds(int size) {
  std::vector<size_t> all{sizeof(Slot::tiny), kLongWorkBytes,   fold_everything_limit(size),
                          lane_bytes(1),      lane_bytes(size), lane_bytes(size) * size};
  if (size == 2) all.push_back(kFirstTradeBytes);
  std::sort(all.begin(), all.end());
  all.erase(std::unique(all.begin(), all.end()), all.end());
  return all;
}

}  // namespace distops::shm
