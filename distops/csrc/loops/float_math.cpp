#include "loops/float_math.h"

#include "loops/special_functions.h"

namespace distops::DISTOPS_ISA {
namespace {

// Below this, either GELU is -0.0. Stopping here spares -inf a product with 0.
constexpr float kGeluFloor = -40;

template <class T>
inline T gelu_erf(T x) {
  const T tail = normal_tail(magnitude(x));
  return (x < kGeluFloor ? kGeluFloor : x) * (x < 0 ? tail : 1 - tail);
}

// (1 + tanh(u)) / 2 is the sigmoid of 2u, which does not cancel where u is negative.
template <class T>
inline T gelu_tanh(T x) {
  constexpr double kSlope = 1.5957691216057308;  // 2 sqrt(2 / pi)
  const T small = exp_of_negative((x * x * T(-0.044715 * kSlope) - T(kSlope)) * magnitude(x));
  return (x < kGeluFloor ? kGeluFloor : x) * (x < 0 ? small : 1) / (1 + small);
}

template <class T, T (*function)(T)>
[[gnu::flatten]] void curve(const T* x, T* out, size_t width) {
  for (size_t i = 0; i < width; ++i) out[i] = function(x[i]);
}

// Combines term(i) for each i below `width`, in as many lanes whatever the vectors' size.
template <class A, class Term, class Combine>
inline A fold_row(size_t width, A identity, Term term, Combine combine) {
  constexpr size_t kLanes = 32;
  A lanes[kLanes];
  for (A& lane : lanes) lane = identity;
  size_t at = 0;
  for (; at + kLanes <= width; at += kLanes) {
#pragma GCC unroll 16  // fewer than the lanes, or the loop is unrolled before it is vectorised
    for (size_t i = 0; i < kLanes; ++i) lanes[i] = combine(lanes[i], term(at + i));
  }
#pragma GCC unroll 1
  for (size_t i = 0; i < width % kLanes; ++i) lanes[i] = combine(lanes[i], term(at + i));
#pragma GCC unroll 5
  for (size_t half = kLanes / 2; half; half /= 2) {
#pragma GCC unroll 1
    for (size_t i = 0; i < half; ++i) lanes[i] = combine(lanes[i], lanes[i + half]);
  }
  return lanes[0];
}

// In double, where no row of floats overflows or loses its small terms.
template <class Term>
inline double sum_row(size_t width, Term term) {
  return fold_row(width, 0.0, term, [](double a, double b) { return a + b; });
}

template <class T>
void softmax(const T* x, T* out, size_t width) {
  // This passes over a NaN, which then reaches the whole row through the sum.
  const T peak = fold_row(
      width, T(-__builtin_inf()), [x](size_t i) { return x[i]; },
      [](T a, T b) { return a > b ? a : b; });
  for (size_t i = 0; i < width; ++i) out[i] = exp_of_negative(x[i] - peak);
  const T factor = T(1 / sum_row(width, [out](size_t i) { return out[i]; }));
  for (size_t i = 0; i < width; ++i) out[i] *= factor;
}

template <class T>
void normalize(const T* x, const T* scale, const T* bias, T* out, size_t width, double epsilon) {
  const double mean = sum_row(width, [x](size_t i) { return x[i]; }) / width;
  const double squares = sum_row(width, [=](size_t i) { return (x[i] - mean) * (x[i] - mean); });
  const double factor = 1 / __builtin_sqrt(squares / width + epsilon);
  for (size_t i = 0; i < width; ++i) {
    const T standard = T((x[i] - mean) * factor);
    out[i] = scale ? standard * scale[i] + bias[i] : standard;
  }
}

template <class T>
constexpr RowLoops<T> kRowLoops{
    .curves = {curve<T, error_function>, curve<T, gelu_erf<T>>, curve<T, gelu_tanh<T>>},
    .softmax = softmax<T>,
    .normalize = normalize<T>};

}  // namespace

extern const FloatMathLoops kFloatMathLoops{kRowLoops<float>, kRowLoops<double>};

}  // namespace distops::DISTOPS_ISA
