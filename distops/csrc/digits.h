// The definition of an exact sum: a fixed-point number wide enough for any sum of a format's
// floats, and its rounding. Like ops.h, it is read by the GPU's compiler too.
#pragma once

#include "ops.h"

namespace distops::DISTOPS_ISA {

using u128 = unsigned __int128;

template <Float T>
constexpr int kFractionBits = [] {
  int bits = 0;
  while (!(Format<T>::kInfinity >> bits & 1)) ++bits;
  return bits;
}();

// All zeros is the sum of nothing. Once carried, up to 2^20 of these may be added word by word, in
// any order, as an allreduce of int64 does.
template <Float T>
struct Digits {
  using Element = T;
  using Accumulator = Digits;
  using Bits = typename Format<T>::Unsigned;
  static constexpr int kFraction = kFractionBits<T>;
  static constexpr int kTopExponent = Format<T>::kInfinity >> kFraction;
  // A digit has 32 bits, and the lowest counts the smallest denormal. The rest of each word holds
  // carries. The last digit lies above any element, and has the sign.
  static constexpr int kDigits = (kTopExponent + kFraction - 1) / 32 + 2;
  static constexpr int kWords = kDigits + 1;
  static constexpr int kAddsPerCarry = kFraction < 32 ? 128 : 1024;

  i64 word[kWords];

  void add(T x) {
    const u64 bits = bits_as<Bits>(x), fraction = bits & ((1ull << kFraction) - 1);
    const int exponent = bits >> kFraction & kTopExponent;
    const i64 sign = -static_cast<i64>(bits >> (8 * sizeof(T) - 1));
    if (exponent == kTopExponent) {
      word[kSeen] |= fraction ? kPlusInfinity | kMinusInfinity
                     : sign   ? kMinusInfinity
                              : kPlusInfinity;
      return;
    }
    word[kSeen] |= bits == kSignBit ? 0 : kNotMinusZero;
    const u64 significand = fraction | u64{exponent != 0} << kFraction;
    const int place = exponent - (exponent != 0), at = place / 32, shift = place % 32;
    const auto add_to = [sign](i64& digit, i64 amount) { digit += (amount ^ sign) - sign; };
    if constexpr (kFraction < 32) {
      add_to(word[at], significand << shift);
    } else {
      add_to(word[at], static_cast<u32>(significand << shift));
      add_to(word[at + 1], significand >> (32 - shift));
    }
  }

  void carry() {
    for (int at = 0; at + 1 < kDigits; ++at) {
      word[at + 1] += word[at] >> 32;
      word[at] &= 0xffffffff;
    }
    word[kSeen] = saw(kNotMinusZero) | saw(kPlusInfinity) | saw(kMinusInfinity);
  }

  // The sum over `divisor`, rounded half to even. It uses up the digits.
  T round(u64 divisor) {
    carry();
    if (saw(kPlusInfinity) && saw(kMinusInfinity)) return with_sign(false, kNan);
    if (saw(kPlusInfinity) || saw(kMinusInfinity)) return with_sign(saw(kMinusInfinity), kInfinity);
    const bool is_negative = word[kDigits - 1] < 0;
    if (is_negative) {
      for (int at = 0; at < kDigits; ++at) word[at] = -word[at];
      carry();
    }
    int at = kDigits - 1;
    while (at >= 0 && !word[at]) --at;
    if (at < 0) return with_sign(!saw(kNotMinusZero), 0);

    // Long division, until there is a bit to round by: at the latest, in a digit below the lowest.
    u128 quotient = 0;
    u64 remainder = 0;
    for (; at >= -1 && !(quotient >> kPrecision); --at) {
      const u128 dividend = (u128{remainder} << 32) + (at < 0 ? 0 : word[at]);
      const u128 digit = divisor == 1 ? dividend : dividend / divisor;
      quotient = (quotient << 32) + digit;
      remainder = dividend - digit * divisor;
    }
    int place = 32 * (at + 1);  // of the quotient's lowest bit
    bool is_inexact = remainder;
    for (; at >= 0; --at) is_inexact |= word[at] != 0;
    for (int shift = 32; shift; shift /= 2) {
      if (place + shift >= 0 && !(quotient >> shift >> kPrecision)) continue;
      is_inexact |= static_cast<u64>(quotient) << (64 - shift) != 0;
      quotient >>= shift, place += shift;
    }
    const u64 significand = static_cast<u64>(quotient) >> 1;
    const bool rounds_up = quotient & 1 && (is_inexact || significand & 1);
    // The leading bit, and a carry out of it, land in the exponent.
    const u64 magnitude = (static_cast<u64>(place + 1) << kFraction) + significand + rounds_up;
    return with_sign(is_negative, magnitude < kInfinity ? magnitude : kInfinity);
  }

 private:
  static constexpr int kPrecision = kFraction + 1;
  static constexpr u64 kInfinity = Format<T>::kInfinity, kSignBit = 1ull << (8 * sizeof(T) - 1);
  static constexpr u64 kNan = kInfinity | 1ull << (kFraction - 1);  // the same for any order
  // The last word has a count of each of these. A NaN counts as both infinities.
  static constexpr int kSeen = kDigits;
  static constexpr i64 kNotMinusZero = 1, kPlusInfinity = 1LL << 21, kMinusInfinity = 1LL << 42;

  i64 saw(i64 what) const { return word[kSeen] & what * ((1 << 21) - 1) ? what : 0; }
  static T with_sign(bool is_negative, u64 magnitude) {
    return bits_as<T>(static_cast<Bits>((is_negative ? kSignBit : 0) | magnitude));
  }
};

}  // namespace distops::DISTOPS_ISA
