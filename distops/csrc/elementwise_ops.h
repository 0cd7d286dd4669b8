// The operations on two elements that are not reductions, in the form and under the rules of ops.h.
#pragma once

#include "ops.h"

namespace distops::DISTOPS_ISA {

template <class T>
concept Integer = requires(T x) { x % x; };

// NVRTC declares the math functions itself, and lacks GCC's built-in names for them.
#ifdef __CUDACC_RTC__
#define DISTOPS_MATH(name) ::name
#else
#define DISTOPS_MATH(name) __builtin_##name
#endif

// The C library's, by argument type.
inline float remainder_of(float a, float b) { return DISTOPS_MATH(fmodf)(a, b); }
inline double remainder_of(double a, double b) { return DISTOPS_MATH(fmod)(a, b); }
inline float floor_of(float x) { return DISTOPS_MATH(floorf)(x); }
inline double floor_of(double x) { return DISTOPS_MATH(floor)(x); }
inline float with_sign_of(float x, float sign) { return DISTOPS_MATH(copysignf)(x, sign); }
inline double with_sign_of(double x, double sign) { return DISTOPS_MATH(copysign)(x, sign); }
inline float power_of(float a, float b) { return DISTOPS_MATH(powf)(a, b); }
inline double power_of(double a, double b) { return DISTOPS_MATH(pow)(a, b); }

inline Complex<double> power_of(Complex<double> a, Complex<double> b) {
#ifdef __CUDACC_RTC__
  const Complex<double> logarithm{::log(::hypot(a.re, a.im)), ::atan2(a.im, a.re)};
  const auto [growth, angle] = Prod<Complex<double>>::apply(b, logarithm);
  const double size = ::exp(growth);
  // A size that overflows or vanishes must not make NaN of a part that is zero.
  if (size == 0 && angle - angle != 0) return {0, 0};
  return {size * ::cos(angle), angle == 0 ? angle : size * ::sin(angle)};
#else
  const __complex__ double base{a.re, a.im}, exponent{b.re, b.im};
  const __complex__ double power = __builtin_cpow(base, exponent);
  return {__real__ power, __imag__ power};
#endif
}

// Takes integers as unsigned, which wrap.
template <class T>
struct Sub : Operation<T> {
  template <class A>
  static A apply(A a, A b) {
    return static_cast<A>(a - b);
  }
  template <class F>
  static Complex<F> apply(Complex<F> a, Complex<F> b) {
    return {a.re - b.re, a.im - b.im};
  }
};

template <class T>
struct Div : Operation<T> {
  template <Integer I>
  static I apply(I a, I b) {
    // The two divisors that can trap never reach the division.
    const bool negates = I(-1) < 0 && b == I(-1);
    const I quotient = truncated(a, (b == 0) | negates ? I{1} : b);
    return b == 0 ? I{0} : negates ? static_cast<I>(0 - static_cast<u64>(a)) : quotient;
  }

  template <Float F>
  static F apply(F a, F b) {
    return a / b;
  }

  // Smith's method, which scales by the divisor's larger part so that no square overflows.
  template <class F>
  static Complex<F> apply(Complex<F> a, Complex<F> b) {
    const F re_size = with_sign_of(b.re, F{1}), im_size = with_sign_of(b.im, F{1});
    if (re_size == 0 && im_size == 0) return {a.re / re_size, a.im / im_size};
    if (re_size < im_size) {
      a = {a.im, -a.re};
      b = {b.im, -b.re};
    }
    const F ratio = b.im / b.re, divisor = b.re + b.im * ratio;
    return {(a.re + a.im * ratio) / divisor, (a.im - a.re * ratio) / divisor};
  }

 private:
  // Only floats divide in vectors. With bits to spare, their quotient never rounds up to an
  // integer.
  template <class I>
  static I truncated(I a, I b) {
    if constexpr (sizeof(I) <= 2) {
      return static_cast<I>(static_cast<float>(a) / static_cast<float>(b));
    } else if constexpr (sizeof(I) == 4) {
      return static_cast<I>(static_cast<double>(a) / static_cast<double>(b));
    } else {
      return a / b;
    }
  }
};

template <class T>
struct FloorDiv : Operation<T> {
  template <Integer I>
  static I apply(I a, I b) {
    const I quotient = Div<I>::apply(a, b);
    const bool inexact = static_cast<I>(static_cast<u64>(quotient) * static_cast<u64>(b)) != a;
    return static_cast<I>(quotient - (inexact & (b != 0) & ((a ^ b) < 0)));
  }

  // The floor of the true quotient, not of the rounded one: 1 // 0.1 is 9, as in Python and NumPy.
  template <Float F>
  static F apply(F a, F b) {
    if (b == 0) return a / b;
    const F left_over = remainder_of(a, b);
    const bool below_zero = left_over != 0 && (left_over < 0) != (b < 0);
    const F nearly_whole = (a - left_over) / b - below_zero;
    if (nearly_whole == 0) return with_sign_of(F{0}, a / b);
    const F whole = floor_of(nearly_whole);
    return nearly_whole - whole > F{0.5} ? whole + 1 : whole;
  }
};

template <class T>
struct Pow : Operation<T> {
  template <Integer I>
  static I apply(I a, I b) {
    if constexpr (I(-1) < 0) {
      if (b < 0 && a != 1 && a != -1) return 0;
      if (b < 0) return b & 1 ? a : I{1};
    }
    return static_cast<I>(by_squaring<u64>(1, a, b));
  }

  template <Float F>
  static F apply(F a, F b) {
    return b == 2 ? a * a : power_of(a, b);
  }

  template <class F>
  static Complex<F> apply(Complex<F> a, Complex<F> b) {
    using Wide = Complex<double>;
    const Wide power = complex_power(Wide{a.re, a.im}, Wide{b.re, b.im});
    return {static_cast<F>(power.re), static_cast<F>(power.im)};
  }

 private:
  template <class A>
  static A by_squaring(A one, A base, u64 exponent) {
    A power = exponent & 1 ? base : one;
    while (exponent >>= 1) {
      base = Prod<A>::apply(base, base);
      if (exponent & 1) power = Prod<A>::apply(power, base);
    }
    return power;
  }

  template <class Wide>
  static Wide complex_power(Wide a, Wide b) {
    const Wide one{1, 0};
    if (b.re == 0 && b.im == 0) return one;
    if (a.re == 0 && a.im == 0) {
      const double nan = bits_as<double>(0x7ff8ull << 48);
      return b.re > 0 ? Wide{0, 0} : Wide{nan, nan};
    }
    // Small whole powers are products, so that 1j squared is exactly -1.
    if (const double size = with_sign_of(b.re, 1.0);
        b.im == 0 && size < 100 && size == floor_of(size)) {
      const Wide power = by_squaring(one, a, static_cast<u64>(size));
      return b.re > 0 ? power : Div<Wide>::apply(one, power);
    }
    return power_of(a, b);
  }
};

// AND and OR are Min<Bool> and Max<Bool>.
struct Xor : Operation<Bool> {
  static u8 apply(u8 a, u8 b) { return a ^ b; }
};

template <class T>
struct Comparison : Operation<T> {
  static Bool lower(u8 holds, i64 /*count*/) { return {holds}; }
};

template <class T>
struct Equal : Comparison<T> {
  template <class A>
  static u8 apply(A a, A b) {
    return a == b;
  }
  template <class F>
  static u8 apply(Complex<F> a, Complex<F> b) {
    return (a.re == b.re) & (a.im == b.im);
  }
};

template <class T>
struct Greater : Comparison<T> {
  static u8 apply(Widened<T> a, Widened<T> b) { return a > b; }
};

template <class T>
struct Less : Comparison<T> {
  static u8 apply(Widened<T> a, Widened<T> b) { return a < b; }
};

}  // namespace distops::DISTOPS_ISA
