// The leaves of an exact sum. Its totals are estimates, whose order changes no result.

#include "kernels/reducer.h"
#include "loops/blocks.h"
#include "loops/estimate.h"

namespace distops::DISTOPS_ISA {
namespace {

constexpr size_t kMostRows = 16, kLongestRun = 16 << 10;
constexpr size_t kBytesAhead = 512;  // the processor itself prefetches too few of so many rows

// As many as the registers hold.
template <Float T>
constexpr int kLanesOf = kVectorBytes / (sizeof(T) == 8 && kVectorBytes < 64 ? 4 : 2);

template <class E, int kCount = kVectorBytes / sizeof(E)>
struct VectorOf {
  typedef E Type __attribute__((vector_size(kCount * sizeof(E))));

  [[gnu::always_inline]] static Type at(const E* elements) {
    Type vector;
    __builtin_memcpy(&vector, elements, sizeof(Type));
    return vector;
  }
};

// An estimate for each column of a few rows. The losses of its last sum are not worked out: the
// range of the elements says that there are none, or bounds them.
template <bool kPrefetches = false, Float T>
[[gnu::always_inline]] inline void sum_block(const T* row, intptr_t step, size_t rows, auto take) {
  using W = Widened<T>;
  using Doubles = typename VectorOf<double>::Type;
  using Wides = typename VectorOf<W>::Type;
  using Bits = typename VectorOf<typename Format<W>::Signed>::Type;
  constexpr int kLanes = kLanesOf<T>, kDoubles = kVectorBytes / 8,
                kWides = kVectorBytes / sizeof(W);
  constexpr bool kHasLow = sizeof(T) == 8;
  Doubles highs[kLanes / kDoubles], lows[kLanes / kDoubles] = {};
  Wides largests[kLanes / kWides] = {}, smallests[kLanes / kWides];
  for (Doubles& high : highs) high = -Doubles{};
  for (Wides& smallest : smallests) smallest = Wides{} + __builtin_inff();
#pragma GCC unroll 1
  for (size_t left = rows; left; --left, row += step) {
    W widened[kLanes];
    const W* wide = reinterpret_cast<const W*>(row);
    if constexpr (sizeof(T) == 2) load<kLanes>(widened, row), wide = widened;
    for (size_t at = 0; kPrefetches && at < kLanes * sizeof(T); at += 64)
      __builtin_prefetch(reinterpret_cast<const char*>(row) + kBytesAhead + at, 0, 2);
    for (int i = 0; i < kLanes / kDoubles; ++i) {
      const Doubles x =
          __builtin_convertvector(VectorOf<W, kDoubles>::at(wide + i * kDoubles), Doubles);
      kHasLow ? lows[i] += add_and_lose(highs[i], x) : highs[i] += x;
    }
    for (int i = 0; i < kLanes / kWides; ++i) {
      const Bits bits =
          bits_as<Bits>(VectorOf<W>::at(wide + i * kWides)) & kHighest<typename Format<W>::Signed>;
      const Wides magnitude = bits_as<Wides>(bits), below = bits_as<Wides>(bits - 1);  // NaN for 0
      largests[i] = largests[i] > magnitude ? largests[i] : magnitude;
      smallests[i] = below < smallests[i] ? below : smallests[i];
    }
  }
  double high[kLanes], low[kLanes];
  W largest[kLanes], smallest[kLanes];
  __builtin_memcpy(high, highs, sizeof(high)), __builtin_memcpy(low, lows, sizeof(low));
  __builtin_memcpy(largest, largests, sizeof(largest));
  __builtin_memcpy(smallest, smallests, sizeof(smallest));
  // No partial sum passes `reach`, and all are multiples of the smallest element's last place.
  const double count = static_cast<double>(rows), scale = kHasLow ? count * count * 0x1p-53 : count;
  constexpr double kRange = 1ull << (52 - kFractionBits<T>);
#pragma GCC unroll 1
  for (int i = 0; i < kLanes; ++i) {
    const double reach = largest[i] * scale;
    Estimate<T> total{high[i]};
    if constexpr (kHasLow) total.low = low[i];
    total.slack = reach <= smallest[i] * kRange ? 0 : reach * (count * 0x1p-53);
    take(i, total);
  }
}

// Estimates side by side, with each member in vectors of its own.
template <Float T>
class Lanes {
 public:
  using Total = Estimate<T>;
  static constexpr int kLanes = kLanesOf<T>;

  [[gnu::always_inline]] Total operator[](int i) const {
    Total total{high_[i]};
    if constexpr (kHasLow) total.low = low_[i];
    total.slack = slack_[i];
    return total;
  }
  [[gnu::always_inline]] void set(int i, const Total& total) {
    high_[i] = total.high, slack_[i] = total.slack;
    if constexpr (kHasLow) low_[i] = total.low;
  }
  [[gnu::always_inline]] void merge(int i, const Total& next) {
    Total total = (*this)[i];
    total.merge(next);
    set(i, total);
  }

  // Into the first kLeft lanes.
  template <int kLeft, int kHalf = kLanes / 2>
  [[gnu::always_inline]] void fold() {
#pragma GCC unroll 1
    for (int i = 0; i < kHalf; ++i) merge(i, (*this)[i + kHalf]);
    if constexpr (kHalf > kLeft) fold<kLeft, kHalf / 2>();
  }

 private:
  static constexpr bool kHasLow = std::is_same_v<Total, DoubleEstimate>;
  double high_[kLanes], low_[kLanes], slack_[kLanes];
};

// A complex number is two parts, which take neighbouring lanes.
template <Float T, int kParts>
struct ExactLeaves {
  using Total = Estimate<T>;
  using Bits = typename Format<T>::Unsigned;
  static constexpr size_t kLanes = kLanesOf<T>;
  static constexpr size_t kItem = kParts * sizeof(T);
  static constexpr Bits kOpen = static_cast<Bits>(~0ull);  // a NaN that no sum gives

  static const T* at(const Leaf& leaf, size_t index) {
    return reinterpret_cast<const T*>(leaf.data + leaf.stride * static_cast<intptr_t>(index));
  }

  // With minus zeros, which change no sum.
  static void pad(T* __restrict row, const T* __restrict parts, size_t count) {
    const T nothing = narrow<T>(Widened<T>{-0.0});
    for (size_t i = 0; i < kLanes; ++i) row[i] = nothing;
    for (size_t i = 0; i < count % kLanes; ++i) row[i] = parts[i];
  }

  [[gnu::noinline]] static void sum_copy(Total* totals, size_t width, const T* rows, size_t count) {
    Total all[kLanes];
    sum_block(rows, kLanes, count, [&](int i, const Total& total) { all[i] = total; });
    __builtin_memcpy(totals, all, width * sizeof(Total));
  }

  static void columns(const Leaf& leaf, void* totals) {
    Total* __restrict const out = static_cast<Total*>(totals);
    const size_t width = leaf.count * kParts, whole = width / kLanes * kLanes;
    const intptr_t step = leaf.stride / static_cast<intptr_t>(sizeof(T));
    for (size_t first = 0; first < whole; first += kLanes) {
      sum_block<true>(at(leaf, 0) + first, step, leaf.length,
                      [&](int i, const Total& total) { out[first + i] = total; });
    }
    if (whole == width) return;
    T rest[kMostRows * kLanes];
    for (size_t row = 0; row < leaf.length; ++row)
      pad(rest + row * kLanes, at(leaf, row) + whole, width - whole);
    sum_copy(out + whole, width - whole, rest, leaf.length);
  }

  static void long_run(Total* totals, const T* run, size_t parts) {
    T rest[kLanes];
    pad(rest, run + parts / kLanes * kLanes, parts);
    Lanes<T> lanes;
    sum_block(rest, 0, 1, [&](int i, const Total& total) { lanes.set(i, total); });
    for (size_t row = 0, rows = parts / kLanes; row < rows; row += kMostRows) {
      sum_block(run + row * kLanes, kLanes, rows - row < kMostRows ? rows - row : kMostRows,
                [&](int i, const Total& total) { lanes.merge(i, total); });
    }
    lanes.template fold<kParts>();
    for (int i = 0; i < kParts; ++i) totals[i] = lanes[i];
  }

  static void runs(const Leaf& leaf, void* totals) {
    constexpr size_t kTogether = kLanes / kParts;
    Total* const out = static_cast<Total*>(totals);
    size_t run = 0;
    // Short runs are turned into columns, which fills the vectors that one run could not.
    for (; leaf.length < kShortRun && run + kTogether <= leaf.count; run += kTogether) {
      T turned[kShortRun * kLanes];
      for (size_t i = 0; i < kTogether; ++i) {
        for (size_t row = 0; row < leaf.length; ++row) {
          __builtin_memcpy(turned + row * kLanes + i * kParts, at(leaf, run + i) + row * kParts,
                           kItem);
        }
      }
      sum_copy(out + run * kParts, kLanes, turned, leaf.length);
    }
    for (; run < leaf.count; ++run)
      long_run(out + run * kParts, at(leaf, run), leaf.length * kParts);
  }

  static void combine(void* earlier, const void* later, size_t count) {
    Total* __restrict const a = static_cast<Total*>(earlier);
    const Total* __restrict const b = static_cast<const Total*>(later);
    for (size_t i = 0; i < count * kParts; ++i) a[i].merge(b[i]);
  }

  template <bool kMean, int N>
  [[gnu::always_inline]] static void round(Bits* __restrict results, const Total* __restrict totals,
                                           double volume) {
    Widened<T> least[N], most[N];
    for (int i = 0; i < N; ++i) {
      const Bounds bounds = totals[i].template bounds<kMean>(volume);
      least[i] = towards<T>(bounds.least), most[i] = towards<T>(bounds.most);
    }
    T low[N], high[N];
    store<N>(low, least), store<N>(high, most);
    for (int i = 0; i < N; ++i) {
      const Bits bits = bits_as<Bits>(low[i]);
      results[i] = bits == bits_as<Bits>(high[i]) ? bits : kOpen;
    }
  }

  template <bool kMean>
  static void finish(char* results, const void* totals, size_t count, size_t volume) {
    Bits* __restrict const out = reinterpret_cast<Bits*>(results);
    const Total* __restrict const in = static_cast<const Total*>(totals);
    const double divisor = static_cast<double>(volume);
    size_t i = 0;
    for (; i + 32 <= count * kParts; i += 32) round<kMean, 32>(out + i, in + i, divisor);
    for (; i < count * kParts; ++i) round<kMean, 1>(out + i, in + i, divisor);
  }

  static size_t find_open(const char* results, size_t from, size_t count) {
    constexpr size_t kBlock = 64;
    const Bits* const parts = reinterpret_cast<const Bits*>(results);
    const size_t end = count * kParts;
    size_t i = from * kParts;
    for (; i + kBlock <= end; i += kBlock) {
      Bits open = 0;
      for (size_t j = 0; j < kBlock; ++j) open |= parts[i + j] == kOpen;
      if (open) break;
    }
    while (i < end && parts[i] != kOpen) ++i;
    return i / kParts;
  }

  static void add_digits(void* digits, const char* elements, intptr_t stride, size_t count) {
    for (int part = 0; part < kParts; ++part) {
      Digits<T>& sum = static_cast<Digits<T>*>(digits)[part];
      for (size_t i = 0; i < count; sum.carry()) {
        const size_t end = count - i < sum.kAddsPerCarry ? count : i + sum.kAddsPerCarry;
        for (; i < end; ++i)
          sum.add(reinterpret_cast<const T*>(elements + stride * static_cast<intptr_t>(i))[part]);
      }
    }
  }

  template <bool kMean>
  static void round_digits(char* result, void* digits, size_t volume) {
    for (int part = 0; part < kParts; ++part) {
      const T rounded = static_cast<Digits<T>*>(digits)[part].round(kMean ? volume : 1);
      __builtin_memcpy(result + part * sizeof(T), &rounded, sizeof(T));
    }
  }

  static_assert(kParts * sizeof(Digits<T>) <= kMostDigitBytes);
  template <bool kMean>
  static constexpr Settler kSettler{kParts * sizeof(Digits<T>), find_open, add_digits,
                                    round_digits<kMean>};
  template <bool kMean>
  static constexpr Reducer kReducer{
      kParts * sizeof(Total), kLongestRun,     kMostRows, runs, columns, combine,
      finish<kMean>,          &kSettler<kMean>};
};

template <Float T, int kParts = 1>
const Reducer* reducer_of(ReduceOp op) {
  using Leaves = ExactLeaves<T, kParts>;
  return op == ReduceOp::Avg ? &Leaves::template kReducer<true> : &Leaves::template kReducer<false>;
}

const Reducer* find_exact_reducer(DType dtype, ReduceOp op, size_t volume) {
  if (op != ReduceOp::Sum && op != ReduceOp::Avg) return nullptr;
  switch (dtype) {
    case DType::Float16:
      return reducer_of<Half>(op);
    case DType::BFloat16:
      return reducer_of<BFloat16>(op);
    case DType::Float32:
      return reducer_of<float>(op);
    case DType::Float64:
      return reducer_of<double>(op);
    case DType::Complex64:
      return reducer_of<float, 2>(op);
    case DType::Complex128:
      return reducer_of<double, 2>(op);
    default:
      return kFindReducer(dtype, op, volume);
  }
}

}  // namespace

extern const FindReducer kFindExactReducer = find_exact_reducer;

}  // namespace distops::DISTOPS_ISA
