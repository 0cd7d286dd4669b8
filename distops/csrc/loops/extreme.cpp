// The leaves of a search for the first largest or smallest element.

#include "kernels/reducer.h"
#include "loops/blocks.h"

namespace distops::DISTOPS_ISA {
namespace {

struct Candidate {
  i64 merit;
  i64 index;
};

template <class T, bool kLargest>
struct Search {
  static auto merit(T x) { return Merit<kLargest>::of(x); }
  using M = decltype(merit(T{}));
  // Positions as wide as the merits keep a vector's lanes in step, and bound a leaf's rows.
  using Position = std::make_unsigned_t<M>;
  static constexpr size_t kMostRows = 256;

  static const T* at(const Leaf& leaf, size_t index) {
    return reinterpret_cast<const T*>(leaf.data + leaf.stride * static_cast<intptr_t>(index));
  }

  [[gnu::always_inline]] static M best_of(const T* run, size_t length) {
    // The extreme element has the best merit, and is cheaper to find.
    using Op = Extreme<T, kLargest>;
    auto best = Op::lift(run[0]);
#pragma GCC unroll 4
    for (size_t i = 0; i < length; ++i) best = Op::apply(best, Op::lift(run[i]));
    return merit(Op::lower(best, 1));
  }

  static size_t first_with(M wanted, const T* run, size_t length) {
    constexpr Position kSpan = 128;
    size_t start = 0;
    for (; start + kSpan <= length; start += kSpan) {
      Position first = kSpan;
      for (Position i = 0; i < kSpan; ++i) {
        const Position here = i | (merit(run[start + i]) == wanted ? 0 : kSpan);
        first = here < first ? here : first;
      }
      if (first < kSpan) return start + first;
    }
    // The bound matters only if another thread is writing the array.
    while (start + 1 < length && merit(run[start]) != wanted) ++start;
    return start < length ? start : length - 1;
  }

  // One pass finds the block with the best merit, and only that block is searched for its place.
  static Candidate long_run(const T* run, size_t length) {
    constexpr size_t kBlock = (sizeof(T) == 1 ? 2048 : 1024) / sizeof(T);
    M best = -kHighest<M> - 1;
    size_t start = 0;
    for (size_t block = 0; block < length; block += kBlock) {
      const M found = block + kBlock <= length ? best_of(run + block, kBlock)
                                               : best_of(run + block, length - block);
      start = found > best ? block : start;
      best = found > best ? found : best;
    }
    return {best, static_cast<i64>(start + first_with(best, run + start, length - start))};
  }

  static Candidate short_run(const T* run, size_t length) {
    // With the position in the low bits, the loop needs no branch.
    if constexpr (sizeof(M) < 8) {
      i64 best = -kHighest<i64>;
      for (size_t i = 0; i < length; ++i) {
        const i64 both = i64{merit(run[i])} * 256 + static_cast<i64>(255 - i);
        best = both > best ? both : best;
      }
      return {best >> 8, 255 - (best & 255)};
    }
    return long_run(run, length);
  }

  static void runs(const Leaf& leaf, void* totals) {
    Candidate* const out = static_cast<Candidate*>(totals);
    for (size_t run = 0; run < leaf.count; ++run) {
      out[run] = leaf.length < kShortRun ? short_run(at(leaf, run), leaf.length)
                                         : long_run(at(leaf, run), leaf.length);
      out[run].index += leaf.first;
    }
  }

  template <int K>
  [[gnu::noinline]] static void challenge(M* __restrict best, Position* __restrict where,
                                          const Leaf& leaf, size_t row) {
    const T* rows[K];
    for (int k = 0; k < K; ++k) rows[k] = at(leaf, row + k);
    const size_t count = leaf.count;
    for (size_t i = 0; i < count; ++i) {
      M leader = best[i];
      Position place = where[i];
      for (int k = 0; k < K; ++k) {
        const M rival = merit(rows[k][i]);
        place = rival > leader ? static_cast<Position>(row + k) : place;
        leader = rival > leader ? rival : leader;
      }
      best[i] = leader;
      where[i] = place;
    }
  }

  static void columns(const Leaf& leaf, void* totals) {
    alignas(64) M best[kMaxTile];
    alignas(64) Position where[kMaxTile];
    const size_t count = leaf.count, first = leaf.first;
    for (size_t i = 0; i < count; ++i) {
      best[i] = -kHighest<M> - 1;
      where[i] = 0;
    }
    size_t row = 0;
    for (; row + 4 <= leaf.length; row += 4) challenge<4>(best, where, leaf, row);
    for (; row < leaf.length; ++row) challenge<1>(best, where, leaf, row);
    Candidate* const out = static_cast<Candidate*>(totals);
    for (size_t i = 0; i < count; ++i) out[i] = {best[i], static_cast<i64>(first + where[i])};
  }
};

void combine(void* earlier, const void* later, size_t count) {
  Candidate* __restrict const a = static_cast<Candidate*>(earlier);
  const Candidate* __restrict const b = static_cast<const Candidate*>(later);
  for (size_t i = 0; i < count; ++i) {
    const i64 wins =
        -static_cast<i64>(b[i].merit > a[i].merit);  // a mask, as a branch would be a coin toss
    a[i] = {(b[i].merit & wins) | (a[i].merit & ~wins), (b[i].index & wins) | (a[i].index & ~wins)};
  }
}

void finish(char* results, const void* totals, size_t count, size_t) {
  i32* const indices = reinterpret_cast<i32*>(results);
  for (size_t i = 0; i < count; ++i)
    indices[i] = static_cast<i32>(static_cast<const Candidate*>(totals)[i].index);
}

template <class T, bool kLargest>
constexpr Reducer kSearcher{sizeof(Candidate),
                            32768,
                            Search<T, kLargest>::kMostRows,
                            Search<T, kLargest>::runs,
                            Search<T, kLargest>::columns,
                            combine,
                            finish};

template <class T>
const Reducer* searcher(bool largest) {
  return largest ? &kSearcher<T, true> : &kSearcher<T, false>;
}

const Reducer* find_searcher(DType dtype, bool largest) {
  switch (dtype) {
    case DType::Bool:
      return searcher<Bool>(largest);
    case DType::Int8:
      return searcher<i8>(largest);
    case DType::Int16:
      return searcher<i16>(largest);
    case DType::Int32:
      return searcher<i32>(largest);
    case DType::Int64:
      return searcher<i64>(largest);
    case DType::UInt8:
      return searcher<u8>(largest);
    case DType::UInt16:
      return searcher<u16>(largest);
    case DType::UInt32:
      return searcher<u32>(largest);
    case DType::UInt64:
      return searcher<u64>(largest);
    case DType::Float16:
      return searcher<Half>(largest);
    case DType::BFloat16:
      return searcher<BFloat16>(largest);
    case DType::Float32:
      return searcher<float>(largest);
    case DType::Float64:
      return searcher<double>(largest);
    default:
      return nullptr;
  }
}

}  // namespace

extern const FindSearcher kFindSearcher = find_searcher;

}  // namespace distops::DISTOPS_ISA
