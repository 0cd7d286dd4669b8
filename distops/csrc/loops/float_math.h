// Functions of contiguous float or double arrays. `out` is `x`, or apart from every input.
#pragma once

#include <cstddef>

#include "isa.h"

namespace distops {

enum class Curve { Erf, GeluErf, GeluTanh };

// Each takes one row. Sums have a fixed order, so every instruction set gives the same bits.
template <class T>
struct RowLoops {
  void (*curves[3])(const T* x, T* out, size_t width);  // by Curve
  void (*softmax)(const T* x, T* out, size_t width);
  // `scale` and `bias` are rows too, or both null.
  void (*normalize)(const T* x, const T* scale, const T* bias, T* out, size_t width,
                    double epsilon);
};

struct FloatMathLoops {
  RowLoops<float> floats;
  RowLoops<double> doubles;
};

DISTOPS_DECLARE_LOOPS(FloatMathLoops, kFloatMathLoops, float_math_loops)

}  // namespace distops
