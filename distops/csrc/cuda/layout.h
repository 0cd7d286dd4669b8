// How a thread finds its elements. kernels/cuda/layout.py fills in these structures.
#pragma once

#include "ops.h"

namespace distops::DISTOPS_ISA {

constexpr int kThreads = 256;
constexpr int kMaxDims = 40;  // each is at least 2 long, so no GPU holds a result with more

// Dimensions, the innermost first, each with its step in three spaces (such as a, b and out).
struct Dims {
  i64 count;
  struct {
    i64 length, step[3];
  } dim[kMaxDims];
};

// Neighbours along the innermost dimension. There are none past the last item.
struct Item {
  i64 offset[3];
  int lanes;
};

// Returns the item of that number, with the innermost dimension cut into `per_row` of `width`.
inline Item locate(const Dims& dims, u64 number, int width, u64 per_row) {
  Item item{};
#pragma unroll 1
  for (int d = 0; d < dims.count; ++d) {
    const u64 length = d ? dims.dim[d].length : per_row;
    const u64 rest = number < length ? 0 : number / length;
    const i64 index = (number - rest * length) * (d ? 1 : width);
    for (int space = 0; space < 3; ++space) item.offset[space] += index * dims.dim[d].step[space];
    if (!d) item.lanes = dims.dim[0].length - index < width ? dims.dim[0].length - index : width;
    number = rest;
  }
  if (number) item.lanes = 0;
  return item;
}

// What one instruction loads or stores.
template <class T, int kLanes>
struct alignas(sizeof(T) * kLanes < 16 ? sizeof(T) * kLanes : 16) Pack {
  T lane[kLanes];

  static bool is_at(const char* address, i64 step, int lanes) {
    return lanes == kLanes && step == sizeof(T) &&
           reinterpret_cast<u64>(address) % alignof(Pack) == 0;
  }

  // Lanes beyond `lanes` repeat the first.
  static Pack load(const char* from, i64 step, int lanes) {
    if (is_at(from, step, lanes)) return *reinterpret_cast<const Pack*>(from);
    Pack pack;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      pack.lane[i] = *reinterpret_cast<const T*>(from + (i < lanes ? i * step : 0));
    }
    return pack;
  }

  void store(char* to, i64 step, int lanes) const {
    if (is_at(to, step, lanes)) {
      *reinterpret_cast<Pack*>(to) = *this;
      return;
    }
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      if (i < lanes) *reinterpret_cast<T*>(to + i * step) = lane[i];
    }
  }
};

}  // namespace distops::DISTOPS_ISA
