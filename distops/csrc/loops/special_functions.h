// exp and the error function. For floats they have no branch, call or table, so that loops over
// them vectorise; their polynomials are fitted for the least relative error. Doubles use libm.
#pragma once

#include <cstdint>

namespace distops::DISTOPS_ISA {

// The coefficients start with the highest power's.
template <class... Rest>
inline float polynomial(float x, float sum, Rest... rest) {
  ((sum = sum * x + rest), ...);
  return sum;
}

inline float magnitude(float x) { return __builtin_fabsf(x); }
inline double magnitude(double x) { return __builtin_fabs(x); }

// Gives 0 in place of denormals, which some processors take a hundred times longer over.
inline float exp_of_negative(float x) {
  constexpr float kLowest = -87.33f, kLog2E = 1.44269504f;
  constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;  // n * kLn2High is exact
  constexpr float kRounder = 0x1.8p23f + 127;  // a sum's low bits are then a biased exponent
  const float kept = x < kLowest ? 0 : x;
  const float rounded = kept * kLog2E + kRounder, n = rounded - kRounder;
  const float r = kept - n * kLn2High - n * kLn2Low;
  const float series =
      polynomial(r, 0.0013901306f, 0.008363213f, 0.041666854f, 0.16666576f, 0.5f) * (r * r) + r + 1;
  const float power = __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, rounded) << 23);
  return x < kLowest ? 0 : series * power;
}

inline double exp_of_negative(double x) { return __builtin_exp(x); }

// The chance that a standard normal variable exceeds `x`, which is not negative.
inline float normal_tail(float x) {
  const float t = 1 / (1 + 0.3125f * x);
  return polynomial(t, -0.008164216f, 0.073771365f, -0.21235062f, 0.22424968f, -0.05966577f,
                    0.12757865f, 0.10436239f, 0.12559341f, 0.12462515f) *
         t * exp_of_negative(-0.5f * x * x);
}

inline double normal_tail(double x) { return 0.5 * __builtin_erfc(x * 0.7071067811865476); }

inline float error_function(float x) {
  const float near = x * polynomial(x * x, 7.8538535e-05f, -0.00080101914f, 0.0051883273f,
                                    -0.026853811f, 0.112835854f, -0.37612626f, 1.1283791f);
  const float far = __builtin_copysignf(1 - 2 * normal_tail(magnitude(x) * 1.41421356f), x);
  return magnitude(x) < 1 ? near : far;
}

inline double error_function(double x) { return __builtin_erf(x); }

}  // namespace distops::DISTOPS_ISA
