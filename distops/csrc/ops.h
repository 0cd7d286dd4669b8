// Each operation on one element, defined once. It includes no system header, so that a GPU's
// run-time compiler can read it too.
#pragma once

// The namespace keeps a function compiled with wide instructions from standing in, at link time,
// for the baseline's function of the same name.
namespace distops::DISTOPS_ISA {

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i128 = __int128;

struct Bool {
  u8 byte;
};  // any byte but 0 is true
struct Half {
  u16 bits;
};
struct BFloat16 {
  u16 bits;
};
template <class F>
struct Complex {
  F re, im;
};

template <class To, class From>
inline To bits_as(From from) {
#ifdef __CUDACC_RTC__  // early releases of NVRTC 12 have no bit cast
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
#else
  return __builtin_bit_cast(To, from);
#endif
}

// widen() gives the value that arithmetic is done on; narrow() rounds it back for storing.

template <class T>
inline T widen(T x) {
  return x;
}
inline u8 widen(Bool x) { return x.byte != 0; }
inline float widen(BFloat16 x) { return bits_as<float>(u32{x.bits} << 16); }

inline float widen(Half x) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
#else
  const u32 sign = (x.bits & 0x8000u) << 16, magnitude = x.bits & 0x7fffu;
  const u32 rebias = magnitude >= 0x7c00u ? 255u - 31u : 127u - 15u;
  const u32 normal = (magnitude << 13) + (rebias << 23);
  const u32 denormal = bits_as<u32>(static_cast<float>(static_cast<i32>(magnitude)) * 0x1p-24f);
  return bits_as<float>(sign | (magnitude < 0x400u ? denormal : normal));
#endif
}

template <class T, class Wide>
inline T narrow(Wide x) {
  return static_cast<T>(x);
}
template <>
inline Bool narrow<Bool>(u8 x) {
  return {x};
}

// The bfloat16 is the upper half of the result.
inline u32 round_to_bfloat16(float x) {
  const u32 bits = bits_as<u32>(x);
  return x != x ? bits | 0x400000u : bits + 0x7fffu + ((bits >> 16) & 1u);
}

template <>
inline BFloat16 narrow<BFloat16>(float x) {
  return {static_cast<u16>(round_to_bfloat16(x) >> 16)};
}

template <>
inline Half narrow<Half>(float x) {
#ifdef __CUDA_ARCH__
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return {bits};
#else
  const u32 bits = bits_as<u32>(x), magnitude = bits & 0x7fffffffu;
  const u32 normal = (magnitude - ((127u - 15u) << 23) + 0xfffu + ((magnitude >> 13) & 1u)) >> 13;
  // Beside 0.5 a float's last bit is worth 2^-24, a half's denormal step, so the addition rounds.
  const u32 denormal = bits_as<u32>(bits_as<float>(magnitude) + 0.5f) - bits_as<u32>(0.5f);
  const u32 beyond = magnitude > 0x7f800000u ? 0x7e00u | ((magnitude >> 13) & 0x3ffu) : 0x7c00u;
  const u32 finite = magnitude < bits_as<u32>(0x1p-14f) ? denormal : normal;
  const u32 half = magnitude >= bits_as<u32>(0x1p16f) ? beyond : finite;
  return {static_cast<u16>(((bits >> 16) & 0x8000u) | half)};
#endif
}

template <class T>
using Widened = decltype(widen(T{}));

// The integer that holds a float's bits, and the bits of its infinity.
template <class T>
struct Format;
template <>
struct Format<Half> {
  using Signed = i16;
  using Unsigned = u16;
  static constexpr Signed kInfinity = 0x7c00;
};
template <>
struct Format<BFloat16> {
  using Signed = i16;
  using Unsigned = u16;
  static constexpr Signed kInfinity = 0x7f80;
};
template <>
struct Format<float> {
  using Signed = i32;
  using Unsigned = u32;
  static constexpr Signed kInfinity = 0x7f800000;
};
template <>
struct Format<double> {
  using Signed = i64;
  using Unsigned = u64;
  static constexpr Signed kInfinity = 0x7ffLL << 52;
};
template <class T>
concept Float = requires { Format<T>::kInfinity; };
template <class S>
constexpr S kHighest = static_cast<S>(~0ull >> (65 - 8 * sizeof(S)));

// An operation on elements of type Element: lift() makes an accumulator of one, apply() combines
// two accumulators, and lower() gives the element for the combination of `count`.
template <class T>
struct Operation {
  using Element = T;
  using Accumulator = Widened<T>;
  static Accumulator lift(T x) { return widen(x); }
  static T lower(Accumulator total, i64 /*count*/) { return narrow<T>(total); }
};

// Sum and Prod take integers as unsigned, which wrap.
template <class T>
struct Sum : Operation<T> {
  template <class A>
  static A apply(A a, A b) {
    return static_cast<A>(a + b);
  }
  template <class F>
  static Complex<F> apply(Complex<F> a, Complex<F> b) {
    return {a.re + b.re, a.im + b.im};
  }
};

template <class T>
struct Prod : Operation<T> {
  // 1u keeps 16-bit operands from being promoted to int, whose overflow is undefined.
  template <class A>
  static A apply(A a, A b) {
    return static_cast<A>(1u * a * b);
  }
  template <Float F>
  static F apply(F a, F b) {
    return a * b;
  }
  template <class F>
  static Complex<F> apply(Complex<F> a, Complex<F> b) {
    // Written as a subtraction, GCC fuses this into FMA instructions even with contraction off.
    using Bits = typename Format<F>::Unsigned;
    const F minus_im = bits_as<F>(bits_as<Bits>(a.im) ^ bits_as<Bits>(F{-0.0}));
    return {a.re * b.re + minus_im * b.im, a.re * b.im + a.im * b.re};
  }
};

// These take integers of any width as bytes, and bools as such.
template <class T>
struct BitAnd : Operation<T> {
  static u8 apply(u8 a, u8 b) { return a & b; }
};
template <class T>
struct BitOr : Operation<T> {
  static u8 apply(u8 a, u8 b) { return a | b; }
};
template <class T>
struct BitXor : Operation<T> {
  static u8 apply(u8 a, u8 b) { return a ^ b; }
};

template <class T, bool kLargest>
struct Extreme : Operation<T> {
  template <class A>
  static A apply(A a, A b) {
    return (kLargest ? a > b : a < b) ? a : b;
  }
};

// Floats are compared as integers, in their own width. Flipping the magnitude of the negative ones
// orders them -NaN, -inf, ..., -0, +0, ..., +inf, +NaN. A wrapping shift then carries the NaNs at
// the losing end round to the winning one.
template <Float T, bool kLargest>
struct Extreme<T, kLargest> {
  using Element = T;
  using Accumulator = typename Format<T>::Signed;
  static Accumulator lift(T x) {
    return static_cast<A>(static_cast<U>(flip(bits_as<A>(x))) + kShift);
  }
  static Accumulator apply(Accumulator a, Accumulator b) {
    return (kLargest ? a > b : a < b) ? a : b;
  }
  static T lower(Accumulator key, i64 /*count*/) {
    return bits_as<T>(flip(static_cast<A>(static_cast<U>(key) - kShift)));
  }

 private:
  using A = Accumulator;
  using U = typename Format<T>::Unsigned;
  static constexpr U kNans = kHighest<A> - Format<T>::kInfinity;
  static constexpr U kShift = static_cast<U>(kLargest ? -kNans : kNans);
  static A flip(A bits) {
    return static_cast<A>(bits ^ ((bits >> (8 * sizeof(A) - 1)) & kHighest<A>));
  }
};

template <class T>
using Max = Extreme<T, true>;
template <class T>
using Min = Extreme<T, false>;

template <class T>
struct FloatAvg : Sum<T> {
  static T lower(Widened<T> total, i64 count) { return narrow<T>(divide(total, count)); }
  template <Float F>
  static F divide(F total, i64 count) {
    return total / static_cast<F>(count);
  }
  template <class F>
  static Complex<F> divide(Complex<F> total, i64 count) {
    return {divide(total.re, count), divide(total.im, count)};
  }
};

// `Exact` must hold the whole sum; its division truncates toward zero.
template <class T, class Exact>
struct IntegerAvg : Sum<T> {
  using Accumulator = Exact;
  static Exact lift(T x) { return x; }
  static T lower(Exact total, i64 count) {
    return static_cast<T>(total / static_cast<Exact>(count));
  }
};

// What ARGMAX and ARGMIN seek the greatest of: a signed integer as wide as the element. The two
// zeros tie, and so do all NaNs, which beat any number.
template <bool kLargest>
struct Merit {
  template <class S>
  static S of_signed(S x) {
    return kLargest ? x : static_cast<S>(~x);
  }
  static i8 of(Bool x) { return of_signed<i8>(x.byte != 0); }
  static i8 of(u8 x) { return of_signed(static_cast<i8>(x ^ 0x80u)); }
  static i16 of(u16 x) { return of_signed(static_cast<i16>(x ^ 0x8000u)); }
  static i32 of(u32 x) { return of_signed(static_cast<i32>(x ^ 0x80000000u)); }
  static i64 of(u64 x) { return of_signed(static_cast<i64>(x ^ 1ull << 63)); }
  template <class S>
  static S of(S x) {
    return of_signed(x);
  }

  template <Float F>
  static auto of(F x) {
    using S = typename Format<F>::Signed;
    const S bits = bits_as<S>(x), magnitude = bits & kHighest<S>;
    const S negate = of_signed<S>(bits >> (8 * sizeof(S) - 1));
    const S number = static_cast<S>((magnitude ^ negate) - negate);
    // A mask, because GCC does not vectorise a maximum over selections.
    const S nan = static_cast<S>(Format<F>::kInfinity - magnitude) >> (8 * sizeof(S) - 1);
    return static_cast<S>((number & ~nan) | (kHighest<S> & nan));
  }
};

}  // namespace distops::DISTOPS_ISA
