// The quick way to an exact sum's result. Doubles add up the elements, and keep a bound on what
// they lose. If all sums within that bound round alike, that is the result. Otherwise it is left
// open, for digits.h. With no loss the bound is 0, so ties and zeros are settled here too.
#pragma once

#include <type_traits>

#include "digits.h"

namespace distops::DISTOPS_ISA {

// The result is what both round to. They differ if nothing is known.
struct Bounds {
  double least, most;
};

// Adds `x` to `total`, and returns exactly what was lost (Knuth's TwoSum), or NaN on overflow.
template <class Doubles>
[[gnu::always_inline]] inline Doubles add_and_lose(Doubles& total, Doubles x) {
  const Doubles before = total;
  total += x;
  const Doubles taken = total - before;
  return (before - (total - taken)) + (x - taken);
}

// A slack is itself a rounded sum, which twice covers. The rest covers a few roundings of `value`.
[[gnu::always_inline]] inline double margin(double slack, double value) {
  return 2 * slack + __builtin_fabs(value) * 0x1p-50;
}

// Of elements of up to 32 bits. The sum is within `slack` of `high`, which cannot overflow.
struct SingleEstimate {
  double high, slack = 0;

  [[gnu::always_inline]] void add(double x) { slack += __builtin_fabs(add_and_lose(high, x)); }
  [[gnu::always_inline]] void merge(const SingleEstimate& other) {
    add(other.high);
    slack += other.slack;
  }

  template <bool kMean>
  [[gnu::always_inline]] Bounds bounds(double count) const {
    const double value = high != high ? __builtin_nan("") : kMean ? high / count : high;
    // While a tie times the count fits a double, a quotient is a tie only if the mean is.
    const double doubt =
        kMean ? slack * (1 / count) + __builtin_fabs(value) * (count < 0x1p28 ? 0 : 0x1p-53)
              : slack;
    const bool is_sure = (doubt == 0) | !(__builtin_fabs(high) < __builtin_inf());
    const double reach = margin(doubt, value);
    return {is_sure ? value : value - reach, is_sure ? value : value + reach};
  }
};

// Of doubles. The sum is within `slack` of `high + low`. Overflow makes the slack NaN.
struct DoubleEstimate {
  double high, low = 0, slack = 0;

  [[gnu::always_inline]] void add(double x) { add_low(add_and_lose(high, x)); }
  [[gnu::always_inline]] void merge(const DoubleEstimate& other) {
    add(other.high);
    add_low(other.low);
    slack += other.slack;
  }

  template <bool kMean>
  [[gnu::always_inline]] Bounds bounds(double count) const {
    const DoubleEstimate it = kMean ? normalised().over(count) : normalised();
    const bool is_usable = it.slack + __builtin_fabs(it.low) < __builtin_inf();
    const double reach = it.slack == 0 ? 0 : margin(it.slack, it.low);
    const double least = it.high - (reach - it.low);  // in this form it keeps a minus zero
    const double most = it.slack == 0 ? least : it.high + (reach + it.low);
    return {is_usable ? least : 0, is_usable ? most : 1};
  }

 private:
  [[gnu::always_inline]] void add_low(double x) { slack += __builtin_fabs(add_and_lose(low, x)); }

  [[gnu::always_inline]] DoubleEstimate normalised() const {
    double total = high;
    const double lost = add_and_lose(total, low);
    return {low == 0 ? high : total, lost, slack};
  }

  // A quotient, and its remainder's. The latter is under two last places of the former, so its ties
  // have three bits, and its own rounding makes none.
  [[gnu::always_inline]] DoubleEstimate over(double count) const {
    const auto upper_half = [](double x) { return bits_as<double>(bits_as<u64>(x) >> 27 << 27); };
    const double quotient = high / count, q1 = upper_half(quotient), q2 = quotient - q1;
    const double c1 = upper_half(count), c2 = count - c1;
    double remainder = high - q1 * c1 - q2 * c1 - q1 * c2 - q2 * c2;  // in this order none rounds
    // That holds for counts that any memory has, and away from underflow.
    const double beyond = (count < 0x1p49 ? 0 : __builtin_inf()) +
                          (__builtin_fabs(high) < 0x1p-900 ? __builtin_fabs(high) : 0);
    const double doubt = slack + __builtin_fabs(add_and_lose(remainder, low)) + beyond;
    return {quotient, remainder / count, doubt == 0 ? 0 : doubt * (1 / count) + 0x1p-1020};
  }
};

// On the way to 16 bits it rounds to odd, after which rounding again is as good as rounding once.
template <Float T>
[[gnu::always_inline]] inline Widened<T> towards(double x) {
  constexpr u64 kDropped = sizeof(T) == 2 ? (1ull << (50 - kFractionBits<T>)) - 1 : 0;
  const u64 bits = bits_as<u64>(x);
  return static_cast<Widened<T>>(
      bits_as<double>((bits | ((bits & kDropped) + kDropped)) & ~kDropped));
}

template <Float T>
using Estimate = std::conditional_t<sizeof(T) == 8, DoubleEstimate, SingleEstimate>;

}  // namespace distops::DISTOPS_ISA
