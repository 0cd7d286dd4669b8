// The sizes at which the pumps change what they do. None of them changes a result.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "shm/segment.h"

namespace distops::shm {

inline size_t knob(const char* n, size_t d) {
  const char* v = getenv(n);
  return v ? atol(v) : d;
}

// Below this a call keeps the GIL unless it has to wait.
constexpr size_t kLongWorkBytes = 16 << 10;

// What a rank stages in one step: small enough that staging stays in its core's cache.
inline const size_t kChunkBytes = knob("K_CHUNK", 128 << 10);
inline const size_t kDirect = knob("K_DIRECT", 32 << 10);

// One of `lanes` equal parts of a chunk. With many lanes the chunk grows, up to the whole slot, so
// that steps do not become tiny.
inline size_t lane_bytes(int lanes) {
  const size_t lane = std::max<size_t>(kChunkBytes / lanes, 16 << 10);
  return std::min(lane, kSlotBytes / lanes) / kLine * kLine;
}

// Up to here every rank folds everything, in one step; past it each folds a share, in two.
inline size_t fold_everything_limit(int size) { return kDirect / size / kLine * kLine; }

inline std::vector<size_t> thresholds(int size) {
  std::vector<size_t> all{sizeof(Slot::tiny), kLongWorkBytes,   fold_everything_limit(size),
                          lane_bytes(1),      lane_bytes(size), lane_bytes(size) * size};
  std::sort(all.begin(), all.end());
  all.erase(std::unique(all.begin(), all.end()), all.end());
  return all;
}

}  // namespace distops::shm
