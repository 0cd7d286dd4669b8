// The functions of one float32, under NumPy's names. kernels/cuda/catalog.py lists them.
#pragma once

#include "cuda/elementwise.h"

namespace distops::DISTOPS_ISA {

#define DISTOPS_UNARY(name, value)                       \
  struct Unary_##name : Operation<float> {               \
    static float apply(float x, float) { return value; } \
  }

DISTOPS_UNARY(abs, ::fabsf(x));
DISTOPS_UNARY(arccos, ::acosf(x));
DISTOPS_UNARY(arccosh, ::acoshf(x));
DISTOPS_UNARY(arcsin, ::asinf(x));
DISTOPS_UNARY(arcsinh, ::asinhf(x));
DISTOPS_UNARY(arctan, ::atanf(x));
DISTOPS_UNARY(arctanh, ::atanhf(x));
DISTOPS_UNARY(ceil, ::ceilf(x));
DISTOPS_UNARY(cos, ::cosf(x));
DISTOPS_UNARY(cosh, ::coshf(x));
DISTOPS_UNARY(erf, ::erff(x));
DISTOPS_UNARY(erfc, ::erfcf(x));
DISTOPS_UNARY(exp, ::expf(x));
DISTOPS_UNARY(expm1, ::expm1f(x));
DISTOPS_UNARY(floor, ::floorf(x));
DISTOPS_UNARY(log, ::logf(x));
DISTOPS_UNARY(log1p, ::log1pf(x));
DISTOPS_UNARY(negative, -x);
DISTOPS_UNARY(reciprocal, 1 / x);
DISTOPS_UNARY(rint, ::rintf(x));
DISTOPS_UNARY(sign, x != x ? x : static_cast<float>((x > 0) - (x < 0)));
DISTOPS_UNARY(sin, ::sinf(x));
DISTOPS_UNARY(sinh, ::sinhf(x));
DISTOPS_UNARY(sqrt, ::sqrtf(x));
DISTOPS_UNARY(tan, ::tanf(x));
DISTOPS_UNARY(tanh, ::tanhf(x));

// A family of their own, so that only a program that uses one waits for them to compile.
using UnaryPlan = ElementwisePlan;

template <class Op, int kLanes>
inline void unary(const char* x, const char*, char* out, const UnaryPlan& plan) {
  elementwise<Op, kLanes>(x, nullptr, out, plan);
}

}  // namespace distops::DISTOPS_ISA
