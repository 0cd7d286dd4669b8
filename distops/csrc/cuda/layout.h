// How a thread finds its elements. kernels/cuda/layout.py fills in these structures.
#pragma once

#include "ops.h"

namespace distops::DISTOPS_ISA {

constexpr int kThreads = 256;
constexpr int kMaxDims = 40;  // each is at least 2 long, so no GPU holds a result with more

// Dimensions, the innermost first, each with its step in three spaces (such as a, b and out). The
// innermost counts items, which have several lanes each.
struct Dims {
  i64 lane_step[3];
  i64 fuller, lanes[2];  // a row's first `fuller` items have lanes[0], and the rest lanes[1]
  i64 count;
  struct {
    i64 length, step[3];
    u64 reciprocal, shift;  // a GPU has no instruction that divides
  } dim[kMaxDims];
};

struct Item {
  i64 offset[3];
  int lanes;  // none past the last item
};

inline Item locate(const Dims& dims, u64 number) {
  Item item{};
  const auto enter = [&](int d) {
    const auto& dim = dims.dim[d];
    const u64 rest = __umul64hi(2 * number, dim.reciprocal) >> dim.shift;
    const i64 index = number - rest * dim.length;
    for (int space = 0; space < 3; ++space) item.offset[space] += index * dim.step[space];
    number = rest;
    return index;
  };
  const int lanes = enter(0) < dims.fuller ? dims.lanes[0] : dims.lanes[1];
#pragma unroll 1
  for (int d = 1; number && d < static_cast<int>(dims.count); ++d) enter(d);
  item.lanes = number ? 0 : lanes;
  return item;
}

template <bool kFirst, class First, class Second>
struct Choice {
  using Type = First;
};
template <class First, class Second>
struct Choice<false, First, Second> {
  using Type = Second;
};
template <bool kFirst, class First, class Second>
using Either = typename Choice<kFirst, First, Second>::Type;

// What one instruction loads or stores. Narrow lanes stay inside their words until they are used:
// each would take a register otherwise, and taking them apart would wait for the load.
template <class T, int kLanes>
struct alignas(sizeof(T) * kLanes < 16 ? sizeof(T) * kLanes : 16) Pack {
  static constexpr int kInWord = sizeof(T) < 4 && sizeof(T) * kLanes >= 4 ? 4 / sizeof(T) : 1;
  using Bits = Either<sizeof(T) == 1, u8, u16>;
  Either<(kInWord > 1), u32, T> words[kLanes / kInWord];

  T operator[](int i) const {
    if constexpr (kInWord == 1) {
      return words[i];
    } else {
      return bits_as<T>(static_cast<Bits>(words[i / kInWord] >> i % kInWord * 8 * sizeof(T)));
    }
  }

  template <class Function>
  static Pack of(Function lane) {
    Pack pack{};
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      if constexpr (kInWord == 1) {
        pack.words[i] = lane(i);
      } else {
        pack.words[i / kInWord] |= u32{bits_as<Bits>(lane(i))} << i % kInWord * 8 * sizeof(T);
      }
    }
    return pack;
  }

  static bool is_at(const char* address, i64 step, int lanes) {
    return kLanes == 1 || (lanes == kLanes && step == sizeof(T) &&
                           reinterpret_cast<u64>(address) % alignof(Pack) == 0);
  }

  static Pack at(const char* from) { return *reinterpret_cast<const Pack*>(from); }

  // Lanes beyond `lanes` repeat the last.
  static Pack gather(const char* from, i64 step, int lanes) {
    return of([&](int i) {
      if (i && i < lanes) from += step;
      return *reinterpret_cast<const T*>(from);
    });
  }

  void store(char* to, i64 step, int lanes) const {
    if (is_at(to, step, lanes)) {
      *reinterpret_cast<Pack*>(to) = *this;
      return;
    }
#pragma unroll
    for (int i = 0; i < kLanes; ++i, to += step) {
      if (i < lanes) *reinterpret_cast<T*>(to) = (*this)[i];
    }
  }
};

}  // namespace distops::DISTOPS_ISA
