// One pass of a reduction: every chunk of one dimension becomes a total. The rank fold and
// reduce_extreme are such passes too. No order depends on timing, so the bits repeat.
#pragma once

#include "cuda/layout.h"

namespace distops::DISTOPS_ISA {

// The spaces of `dims` are the input, the output, and the position along the reduced dimension.
struct ReducePlan {
  i64 count;  // of all the elements behind one result
  double scale;
  i64 length, stride, chunk;  // of the reduced dimension
  i64 team_bits;              // 2^this threads share a chunk
  i64 packs_are_kept;         // a pack lies along dims[0]; otherwise along the reduced dimension
  i64 reads_totals, writes_totals;  // of an earlier pass, or for a later one
  i64 per_row;
  Dims dims;
};

template <class Op>
struct Plain : Op {
  static auto lift(typename Op::Element x, i64 /*position*/, float /*scale*/) {
    return Op::lift(x);
  }
  static auto lower(typename Op::Accumulator total, i64 count, float /*scale*/) {
    return Op::lower(total, count);
  }
};

template <class Op>
struct Quantized : Op {
  using Element = i8;
  static auto lift(i8 x, i64 /*position*/, float scale) { return Op::lift(x * scale); }
  static i8 lower(typename Op::Accumulator total, i64 count, float scale) {
    const float steps = ::rintf(Op::lower(total, count) / scale);
    return static_cast<i8>(steps >= -128 ? (steps < 127 ? steps : 127)
                                         : -128);  // NaN fails the test
  }
};

// The result is the index. The value goes to the same place of a second contiguous array.
template <class T, bool kLargest>
struct Search {
  using Element = T;
  struct Accumulator {
    decltype(Merit<kLargest>::of(T{})) merit;
    T value;
    i32 index;
  };
  static Accumulator lift(T x, i64 position, float /*scale*/) {
    return {Merit<kLargest>::of(x), tidy(x), static_cast<i32>(position)};
  }
  static Accumulator apply(Accumulator a, Accumulator b) {
    const bool first = (a.merit > b.merit) | ((a.merit == b.merit) & (a.index < b.index));
    return {first ? a.merit : b.merit, first ? a.value : b.value, first ? a.index : b.index};
  }
  static i32 lower(Accumulator best, i64 /*count*/, float /*scale*/) { return best.index; }

 private:
  static Bool tidy(Bool x) { return {widen(x)}; }
  template <class Other>
  static Other tidy(Other x) {
    return x;
  }
};

// Folds from left to right what lies `at`, `at + hop`, ... in a chunk, each lane on its own.
template <class Op, int kLanes>
inline void fold_lanes(typename Op::Accumulator (&total)[kLanes], const char* chunk, Item item,
                       int at, int hop, int extent, const ReducePlan& plan) {
  using A = typename Op::Accumulator;
  using T = typename Op::Element;
  using Packed = Pack<T, kLanes>;
  constexpr int kInFlight = 4;  // loads that a thread starts before it waits for one
  const bool kept = plan.packs_are_kept;
  const int first = at, width = kept ? 1 : kLanes;
  const i64 step = kept ? plan.dims.dim[0].step[0] : plan.stride, leap = hop * plan.stride;
  const float scale = plan.scale;
  const char* from = chunk + at * plan.stride;
  const auto lift = [&](T x, int i) {
    return Op::lift(x, item.offset[2] + at + (kept ? 0 : i), scale);
  };

  if (!plan.reads_totals && leap % alignof(Packed) == 0 &&
      Packed::is_at(from, step, kept ? item.lanes : kLanes)) {
#pragma unroll 1
    while (at + width <= extent) {
      Packed packs[kInFlight];
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) {
        if (at + n * hop + width <= extent)
          packs[n] = *reinterpret_cast<const Packed*>(from + n * leap);
      }
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) {
        if (at + width > extent) break;
#pragma unroll
        for (int i = 0; i < kLanes; ++i) {
          const A next = lift(packs[n].lane[i], i);
          total[i] = !n && at == first ? next : Op::apply(total[i], next);
        }
        at += hop;
        from += leap;
      }
    }
  }
#pragma unroll 1
  for (; at < extent; at += hop, from += leap) {
    const int lanes = kept ? item.lanes : extent - at;
    A next[kLanes];
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const char* const element = from + (i < lanes ? i * step : 0);
      next[i] = plan.reads_totals ? *reinterpret_cast<const A*>(element)
                                  : lift(*reinterpret_cast<const T*>(element), i);
    }
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      if (i < lanes) total[i] = at == first ? next[i] : Op::apply(total[i], next[i]);
    }
  }
}

template <class Op, int kLanes>
inline void reduce(const char* in, char* values, char* out, const ReducePlan& plan) {
  using A = typename Op::Accumulator;
  __shared__ A shared[kLanes][kThreads];

  // Neighbouring threads read neighbouring packs, so a team is interleaved if packs are kept.
  const bool kept = plan.packs_are_kept;
  const int me = threadIdx.x, team = 1 << plan.team_bits, teams = kThreads >> plan.team_bits;
  const int member = kept ? me / teams : me & (team - 1), next_member = kept ? teams : 1;
  const u64 number = u64{blockIdx.x} * teams + (kept ? me & (teams - 1) : me >> plan.team_bits);
  const Item item = locate(plan.dims, number, kept ? kLanes : 1, plan.per_row);
  const i64 left = item.lanes ? plan.length - item.offset[2] : 0;
  const int extent = left < plan.chunk ? left : plan.chunk, width = kept ? 1 : kLanes;

  A total[kLanes]{};
  fold_lanes<Op>(total, in + item.offset[0], item, member * width, team * width, extent, plan);
#pragma unroll
  for (int i = 0; i < kLanes; ++i) shared[i][me] = total[i];
#pragma unroll 1
  for (int i = 1; !kept && i < kLanes && member * width + i < extent; ++i) {
    shared[0][me] = Op::apply(shared[0][me], shared[i][me]);
  }
#pragma unroll 1
  for (int half = team / 2; half; half /= 2) {
    __syncthreads();
    if (member >= half || (member + half) * width >= extent) continue;
#pragma unroll 1
    for (int i = 0; i < item.lanes; ++i) {
      shared[i][me] = Op::apply(shared[i][me], shared[i][me + half * next_member]);
    }
  }
  if (member) return;

  const i64 step = plan.dims.dim[0].step[1];
#pragma unroll 1
  for (int i = 0; i < item.lanes; ++i) {
    const A whole = shared[i][me];
    const i64 offset = item.offset[1] + i * step;
    if (plan.writes_totals) {
      *reinterpret_cast<A*>(out + offset) = whole;
      continue;
    }
    auto result = Op::lower(whole, plan.count, plan.scale);
    *reinterpret_cast<decltype(result)*>(out + offset) = result;
    if constexpr (requires { whole.value; }) {
      if (values)
        reinterpret_cast<typename Op::Element*>(values)[offset / sizeof(result)] = whole.value;
    }
  }
}

}  // namespace distops::DISTOPS_ISA
