// One pass of a reduction: every chunk of one dimension becomes a total. The rank fold and
// reduce_extreme are such passes too. No order depends on timing or addresses, so the bits repeat.
#pragma once

#include "cuda/reducers.h"

namespace distops::DISTOPS_ISA {

// The spaces of `dims` are the input, the output, and the position along the reduced dimension.
struct ReducePlan {
  i64 count;  // of all the elements behind one result
  double scale;
  i64 length, stride, chunk;        // of the reduced dimension
  i64 team_bits;                    // 2^this threads share a chunk
  i64 interleaved;                  // neighbouring threads are in different teams
  i64 reads_totals, writes_totals;  // of an earlier pass, or for a later one
  Dims dims;
};

constexpr int kInFlight = 4;  // loads that a thread starts before it waits for one

// A thread's part in its team's chunk.
struct Share {
  Item item;
  const char* chunk;
  int extent, member, team;

  // Returns how many of the chunk's first `length` parts are the thread's. It has every `team`th.
  int among(int length, const ReducePlan& plan) const {
    return (length - member + team - 1) >> plan.team_bits;
  }
};

// Calls take(pack, n, is_first) for `count` packs that are `leap` bytes apart.
template <class Packed, class Take>
inline void read(const char* from, i64 leap, int count, i64 step, int lanes, Take take) {
  const bool whole = Packed::is_at(from, step, lanes) && leap % alignof(Packed) == 0;
#pragma unroll 1
  for (int done = 0; done < count;) {
    const int batch = !whole ? 1 : count - done < kInFlight ? count - done : kInFlight;
    Packed packs[kInFlight];
    if (whole) {
#pragma unroll
      for (int n = 0; n < kInFlight; ++n, from += leap) {
        if (!n || n < batch) packs[n] = Packed::at(from);
      }
    } else {
      packs[0] = Packed::gather(from, step, lanes);
      from += leap;
    }
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      if (n && n >= batch) break;
      take(packs[n], done + n, !n && !done);
    }
    done += batch;
  }
}

// Joins kCount lanes, from lane kFirst on, in a tree.
template <class Op, int kCount, int kFirst = 0, class Packed>
inline typename Op::Link join_lanes(const Packed& pack, float scale) {
  if constexpr (kCount == 1) {
    return Op::moved(Op::lift(pack[kFirst], scale), kFirst);
  } else {
    return Op::join(join_lanes<Op, kCount / 2, kFirst>(pack, scale),
                    join_lanes<Op, kCount / 2, kFirst + kCount / 2>(pack, scale));
  }
}

// The walks. Each folds a thread's share into kTotals totals, one for each lane of its item, and a
// team's members start kWidth elements apart.

// A pack has an element of each of kLanes results, which are folded from left to right.
template <int kLanes>
struct Columns {
  static constexpr int kTotals = kLanes, kWidth = 1;

  template <class Op, class A>
  static void fold(A (&totals)[kTotals], const Share& share, const ReducePlan& plan) {
    using Packed = Pack<typename Op::Element, kLanes>;
    const float scale = plan.scale;
    typename Op::Link links[kLanes]{};
    read<Packed>(share.chunk + share.member * plan.stride, share.team * plan.stride,
                 share.among(share.extent, plan), plan.dims.lane_step[0], share.item.lanes,
                 [&](const Packed& pack, int n, bool is_first) {
#pragma unroll
                   for (int i = 0; i < kLanes; ++i) {
                     const auto next =
                         Op::moved(Op::lift(pack[i], scale), share.member + n * share.team);
                     links[i] = is_first ? next : Op::join(links[i], next);
                   }
                 });
#pragma unroll
    for (int i = 0; i < kLanes; ++i) totals[i] = Op::settle(links[i], share.item.offset[2]);
  }
};

// Any strides, and the totals of an earlier pass.
struct Elements : Columns<1> {
  template <class Op, class A>
  static void fold(A (&totals)[kTotals], const Share& share, const ReducePlan& plan) {
    if (plan.reads_totals) return Columns::fold<Totals<Op>>(totals, share, plan);
    Columns::fold<Op>(totals, share, plan);
  }
};

// A pack has neighbours along the reduced dimension, which is contiguous.
template <int kLanes>
struct Rows {
  static constexpr int kTotals = 1, kWidth = kLanes;

  template <class Op, class A>
  static void fold(A (&totals)[kTotals], const Share& share, const ReducePlan& plan) {
    using T = typename Op::Element;
    using Packed = Pack<T, kLanes>;
    const float scale = plan.scale;
    const int packs = share.extent / kLanes, count = share.among(packs, plan);
    const auto place_of = [&](int n) { return (share.member + n * share.team) * kLanes; };
    typename Op::Link link{};
    read<Packed>(share.chunk + share.member * sizeof(Packed), share.team * sizeof(Packed), count,
                 sizeof(T), kLanes, [&](const Packed& pack, int n, bool is_first) {
                   const auto next = Op::moved(join_lanes<Op, kLanes>(pack, scale), place_of(n));
                   link = is_first ? next : Op::join(link, next);
                 });
#pragma unroll 1
    for (int place = place_of(count); place < share.extent; ++place) {  // less than a pack
      const auto next =
          Op::moved(Op::lift(reinterpret_cast<const T*>(share.chunk)[place], scale), place);
      link = place == place_of(0) ? next : Op::join(link, next);
    }
    totals[0] = Op::settle(link, share.item.offset[2]);
  }
};

// Rows of whole packs, at most one for each member. A team takes several rows, or its threads would
// have too few loads in flight.
template <int kLanes, int kRows>
struct ShortRows {
  static constexpr int kTotals = kRows, kWidth = kLanes;

  template <class Op, class A>
  static void fold(A (&totals)[kTotals], const Share& share, const ReducePlan& plan) {
    using T = typename Op::Element;
    using Packed = Pack<T, kLanes>;
    const int place = share.member * kLanes;
    if (place >= share.extent) return;
    const char* from = share.chunk + place * sizeof(T);
    Packed packs[kRows];
    const auto load = [&](auto one) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (i && i < share.item.lanes) from += plan.dims.lane_step[0];
        packs[i] = one();
      }
    };
    if (Packed::is_at(from, sizeof(T), kLanes)) {  // the rows are whole packs apart
      load([&] { return Packed::at(from); });
    } else {
      load([&] { return Packed::gather(from, sizeof(T), kLanes); });
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      totals[i] = Op::settle(join_lanes<Op, kLanes>(packs[i], plan.scale), place);
    }
  }
};

template <class Op, class Walk>
inline void reduce(const char* in, char* values, char* out, const ReducePlan& plan) {
  using A = typename Op::Accumulator;
  constexpr int kTotals = Walk::kTotals;
  __shared__ A shared[kTotals][kThreads];

  const int me = threadIdx.x, team = 1 << plan.team_bits, teams = kThreads >> plan.team_bits;
  const int apart = plan.interleaved ? teams : 1;  // from one member's thread to the next's
  const int member = plan.interleaved ? u32(me * team) / kThreads : me & (team - 1);
  const int my_team = plan.interleaved ? me & (teams - 1) : me >> plan.team_bits;
  const Item item = locate(plan.dims, u64{blockIdx.x} * teams + my_team);
  const i64 left = item.lanes ? plan.length - item.offset[2] : 0;
  const int extent = left < plan.chunk ? left : plan.chunk;

  A totals[kTotals]{};
  Walk::template fold<Op>(totals, {item, in + item.offset[0], extent, member, team}, plan);

#pragma unroll 1
  for (int half = team / 2; half; half /= 2) {
    if (member >= half && member < 2 * half) {
#pragma unroll
      for (int i = 0; i < kTotals; ++i) shared[i][me] = totals[i];
    }
    __syncthreads();
    if (member < half && (member + half) * Walk::kWidth < extent) {
#pragma unroll
      for (int i = 0; i < kTotals; ++i) {
        totals[i] = Op::apply(totals[i], shared[i][me + half * apart]);
      }
    }
  }
  if (member || !item.lanes) return;

  // Steps in the output count elements, so that they serve for indices and values alike.
  const auto put = [&](char* to, auto lane) {
    using T = decltype(lane(0));
    Pack<T, kTotals>::of(lane).store(to + item.offset[1] * sizeof(T),
                                     plan.dims.lane_step[1] * sizeof(T), item.lanes);
  };
  if (plan.writes_totals) return put(out, [&](int i) { return totals[i]; });
  put(out, [&](int i) { return Op::lower(totals[i], plan.count, plan.scale); });
  if constexpr (requires { totals[0].value; }) {
    if (values) put(values, [&](int i) { return totals[i].value; });
  }
}

}  // namespace distops::DISTOPS_ISA
