// The leaves of a local reduction. The order in which elements meet is written out here, with fixed
// lane counts, so it is the same for every instruction set.

#include "kernels/reducer.h"
#include "loops/blocks.h"
#include "loops/reductions.h"

namespace distops::DISTOPS_ISA {
namespace {

constexpr int kLanes = kShortRun;

template <class Op>
struct Leaves {
  using T = typename Op::Element;
  using A = typename Op::Accumulator;

  static const T* at(const char* data, intptr_t stride, size_t index) {
    return reinterpret_cast<const T*>(data + stride * static_cast<intptr_t>(index));
  }

  template <int N>
  [[gnu::always_inline]] static void merge(A* __restrict total, const A* __restrict next) {
    for (int i = 0; i < N; ++i) total[i] = Op::apply(total[i], next[i]);
  }

  // The balanced tree of K blocks that lie `step` elements apart.
  template <int N, int K>
  [[gnu::always_inline]] static void tree(A* __restrict total, const T* first, intptr_t step) {
    if constexpr (K == 1) {
      lift<N, Op>(total, first);
    } else {
      A right[N];
      tree<N, K / 2>(total, first, step);
      tree<N, K / 2>(right, first + K / 2 * step, step);
      merge<N>(total, right);
    }
  }

  template <int N, int K>
  [[gnu::always_inline]] static void add_tree(A* __restrict total, const T* first, intptr_t step) {
    A next[N];
    tree<N, K>(next, first, step);
    merge<N>(total, next);
  }

  template <int N>
  [[gnu::always_inline]] static A across_lanes(A* lanes) {
    if constexpr (N == 1) {
      return lanes[0];
    } else {
#pragma GCC unroll 1
      for (int i = 0; i < N / 2; ++i) lanes[i] = Op::apply(lanes[i], lanes[i + N / 2]);
      return across_lanes<N / 2>(lanes);
    }
  }

  // Block after block. A tree of neighbouring blocks would be read out of order, which defeats the
  // processor's prefetching and measured twice as slow.
  [[gnu::always_inline]] static void chain(A* __restrict lanes, const T* first, size_t blocks) {
    lift<kLanes, Op>(lanes, first);
    size_t block = 1;
    if constexpr (!kRounds && sizeof(T) == 1) {  // a block of bytes is too little for a turn
      for (; block + 4 <= blocks; block += 4)
        add_tree<kLanes, 4>(lanes, first + block * kLanes, kLanes);
    }
#pragma GCC unroll 1
    for (; block < blocks; ++block) add_tree<kLanes, 1>(lanes, first + block * kLanes, 0);
  }

  static A long_run(const T* run, size_t length) {
    constexpr size_t kChain = kRounds ? 8 : kLongestRun / kLanes;
    const size_t blocks = length / kLanes, done = blocks * kLanes;
    A lanes[kLanes];
    chain(lanes, run, blocks < kChain ? blocks : kChain);
    for (size_t block = kChain; kRounds && block < blocks; block += kChain) {
      A next[kLanes];
      chain(next, run + block * kLanes, blocks - block < kChain ? blocks - block : kChain);
      merge<kLanes>(lanes, next);
    }
    A kept[kLanes];  // the loops below index it freely, which would keep `lanes` out of registers
    for (int i = 0; i < kLanes; ++i) kept[i] = lanes[i];
    for (size_t i = 0; i < (length - done) % kLanes; ++i)
      kept[i] = Op::apply(kept[i], Op::lift(run[done + i]));
    return across_lanes<kLanes>(kept);
  }

  [[gnu::noinline]] static void lift_all(A* __restrict lifted, const T* __restrict elements,
                                         size_t count) {
    size_t i = 0;
    if constexpr (kWidensHalves<Op>) {
      for (; i + kLanes <= count; i += kLanes) lift<kLanes, Op>(lifted + i, elements + i);
    }
    for (; i < count; ++i) lifted[i] = Op::lift(elements[i]);
  }

  [[gnu::noinline]] static void join_neighbours(A* __restrict joined, const A* __restrict values,
                                                size_t pairs) {
    for (size_t i = 0; i < pairs; ++i) joined[i] = Op::apply(values[2 * i], values[2 * i + 1]);
  }

  // Many short runs are halved together, which fills the vectors that one run could not.
  static void short_runs(const T* elements, size_t count, size_t length, A* totals) {
    alignas(64) A front[kBatch], back[kBatch / 2];
    A *values = front, *spare = back;
    if (std::is_same_v<T, A> && length % 2 == 0) {
      length /= 2;
      join_neighbours(length == 1 ? totals : values, reinterpret_cast<const A*>(elements),
                      count * length);
    } else {
      lift_all(length == 1 ? totals : values, elements, count * length);
    }
    while (length % 2 == 0) {
      length /= 2;
      A* const joined = length == 1 ? totals : spare;
      join_neighbours(joined, values, count * length);
      spare = values;
      values = joined;
    }
    if (length == 1) return;
    for (size_t left = length; left > 1; left -= left / 2) {
      for (size_t i = 0; i < left / 2; ++i) {
        const size_t partner = i + left - left / 2;
        for (size_t run = 0; run < count * length; run += length) {
          values[run + i] = Op::apply(values[run + i], values[run + partner]);
        }
      }
    }
    for (size_t run = 0; run < count; ++run) totals[run] = values[run * length];
  }

  static void runs(const Leaf& leaf, void* totals) {
    A* const out = static_cast<A*>(totals);
    const bool are_short = leaf.length < kShortRun;
    const size_t batch = are_short ? kBatch / leaf.length : 1;
    for (size_t run = 0; run < leaf.count; run += batch) {
      const T* const elements = at(leaf.data, leaf.stride, run);
      if (are_short) {
        short_runs(elements, leaf.count - run < batch ? leaf.count - run : batch, leaf.length,
                   out + run);
      } else {
        out[run] = long_run(elements, leaf.length);
      }
    }
  }

  template <int K, bool kStarts>
  [[gnu::noinline]] static void add_rows(A* __restrict totals, const T* __restrict rows,
                                         intptr_t step, size_t count) {
    const auto add = [&]<int N>(size_t i) {
      kStarts ? tree<N, K>(totals + i, rows + i, step) : add_tree<N, K>(totals + i, rows + i, step);
    };
    size_t i = 0;
    if constexpr (kWidensHalves<Op>) {
      for (; i + 32 <= count; i += 32) add.template operator()<32>(i);
    }
    for (; i < count; ++i) add.template operator()<1>(i);
  }

  static void columns(const Leaf& leaf, void* totals) {
    A* const out = static_cast<A*>(totals);
    // Four rows at a time, one from each quarter, so that narrow rows are read as four long
    // streams.
    const size_t quarter = leaf.length / 4;
    const intptr_t step =
        leaf.stride / static_cast<intptr_t>(sizeof(T)) * static_cast<intptr_t>(quarter);
    const auto row = [&](size_t index) { return at(leaf.data, leaf.stride, index); };
    quarter ? add_rows<4, true>(out, row(0), step, leaf.count) : lift_all(out, row(0), leaf.count);
    for (size_t i = 1; i < quarter; ++i) add_rows<4, false>(out, row(i), step, leaf.count);
    for (size_t i = quarter ? 4 * quarter : 1; i < leaf.length; ++i)
      add_rows<1, false>(out, row(i), 0, leaf.count);
  }

  static void combine(void* earlier, const void* later, size_t count) {
    A* __restrict const a = static_cast<A*>(earlier);
    const A* __restrict const b = static_cast<const A*>(later);
    for (size_t i = 0; i < count; ++i) a[i] = Op::apply(a[i], b[i]);
  }

  static void finish(char* results, const void* totals, size_t count, size_t volume) {
    T* __restrict const out = reinterpret_cast<T*>(results);
    const A* __restrict const in = static_cast<const A*>(totals);
    size_t i = 0;
    if constexpr (kWidensHalves<Op>) {
      for (; i + 32 <= count; i += 32) lower<32, Op>(out + i, in + i, volume);
    }
    for (; i < count; ++i) out[i] = Op::lower(in[i], volume);
  }

  static constexpr size_t kBatch = 2048;
  // Where rounding occurs, chains of additions are shorter than the 16 of NumPy's pairwise
  // sum.
  static constexpr bool kRounds = !std::is_integral_v<A> && !std::is_same_v<A, i128>;
  static constexpr size_t kLongestRun = (kRounds ? 64 : 512) * kLanes;
  static constexpr Reducer kReducer{sizeof(A), kLongestRun, kRounds ? 32 : 512, runs, columns,
                                    combine,   finish};
};

struct Reducers {
  template <class Op>
  static constexpr const Reducer* of = &Leaves<Op>::kReducer;
};

const Reducer* find_reducer(DType dtype, ReduceOp op, size_t volume) {
  if (op == ReduceOp::Avg && volume >> 31) {  // so many could overflow 64 bits
    if (dtype == DType::Int32) return Reducers::of<IntegerAvg<i32, i128>>;
    if (dtype == DType::UInt32) return Reducers::of<IntegerAvg<u32, i128>>;
  }
  return find_reduction<Reducers>(dtype, op);
}

}  // namespace

extern const FindReducer kFindReducer = find_reducer;

}  // namespace distops::DISTOPS_ISA
