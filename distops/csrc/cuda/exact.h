// One pass of an exact sum. Each result has some lanes, and a thread adds up one lane in digits:
// every so many of the result's elements, or of the digits that an earlier pass wrote.
#pragma once

#include "cuda/layout.h"
#include "digits.h"

namespace distops::DISTOPS_ISA {

// Integers, which the ranks sum in the same way, so that their mean cannot overflow.
template <class T>
struct IntegerDigits {
  using Element = T;
  using Accumulator = IntegerDigits;
  static constexpr int kWords = 3, kAddsPerCarry = 1 << 30;

  i64 word[kWords];

  void add(T x) {
    const i128 value = widen(x);
    word[0] += static_cast<u32>(value), word[1] += static_cast<i64>(value >> 32);
  }
  void carry() {
    for (int at = 0; at + 1 < kWords; ++at) word[at + 1] += word[at] >> 32, word[at] &= 0xffffffff;
  }
  T round(u64 divisor) {
    const i128 total = (i128{word[2]} << 64) + (i128{word[1]} << 32) + word[0];
    if constexpr (requires { T{}.byte; }) {
      return {total != 0};
    } else {
      return IntegerAvg<T, i128>::lower(total, divisor);
    }
  }
};

// `dims` has the reduced dimensions and then the kept ones, in the spaces of the input and the
// output. Digits lie by word, then lane, then result.
struct ExactPlan {
  i64 first, results;  // those of this launch
  i64 volume;          // of the reduced dimensions
  i64 divisor;         // or 0 to write digits, and not round
  i64 lanes_read;      // or 0 to read elements
  i64 lanes;
  i64 interleaved;  // neighbouring threads take different results
  Dims dims;
};

template <class Sum, int>
inline void exact(const char* in, char* /*unused*/, char* out, const ExactPlan& plan) {
  using T = typename Sum::Element;
  const u64 thread = u64{blockIdx.x} * kThreads + threadIdx.x;
  if (thread >= plan.results * plan.lanes) return;
  const i64 result = plan.interleaved ? thread % plan.results : thread / plan.lanes;
  const i64 lane = plan.interleaved ? thread / plan.results : thread % plan.lanes;
  const u64 start = (plan.first + result) * (plan.volume ? plan.volume : 1);

  Sum sum{};
  if (plan.lanes_read) {
    const i64* const words = reinterpret_cast<const i64*>(in) + result;
    for (i64 from = lane; from < plan.lanes_read; from += plan.lanes) {
      for (int at = 0; at < Sum::kWords; ++at)
        sum.word[at] += words[(at * plan.lanes_read + from) * plan.results];
    }
  } else {
    int adds = 0;
    for (i64 index = lane; index < plan.volume; index += plan.lanes) {
      const char* const at = in + locate(plan.dims, start + index).offset[0];
      T element;
      if (reinterpret_cast<u64>(at) % sizeof(T)) {
        memcpy(&element, at, sizeof(T));
      } else {
        element = *reinterpret_cast<const T*>(at);
      }
      sum.add(element);
      if (++adds == Sum::kAddsPerCarry) sum.carry(), adds = 0;
    }
  }
  sum.carry();

  if (plan.divisor) {
    const T rounded = sum.round(plan.divisor);
    memcpy(out + locate(plan.dims, start).offset[1], &rounded, sizeof(T));  // it may be unaligned
    return;
  }
  for (int at = 0; at < Sum::kWords; ++at)
    reinterpret_cast<i64*>(out)[(at * plan.lanes + lane) * plan.results + result] = sum.word[at];
}

}  // namespace distops::DISTOPS_ISA
