// An operation on matching elements. A thread takes one pack of them.
#pragma once

#include "cuda/layout.h"
#include "elementwise_ops.h"

namespace distops::DISTOPS_ISA {

struct ElementwisePlan {
  struct {
    u64 words[2];
  } constant;  // stands for an operand that is null
  Dims dims;   // of a, b and out
};

// Gives the first operand as another type, or as the same.
template <class From, class To>
struct Convert : Operation<From> {
  static Widened<From> apply(Widened<From> a, Widened<From>) { return a; }
  static To lower(Widened<From> a, i64 /*count*/) { return narrow<To>(a); }
};

// NumPy's fmod, which has the dividend's sign. An integer divided by 0 leaves 0.
template <class T>
struct Fmod : Operation<T> {
  template <Integer I>
  static I apply(I a, I b) {
    const u64 multiple = static_cast<u64>(Div<I>::apply(a, b)) * static_cast<u64>(b);
    return b == 0 ? I{0} : static_cast<I>(static_cast<u64>(a) - multiple);
  }
  template <Float F>
  static F apply(F a, F b) {
    return remainder_of(a, b);
  }
};

// NumPy's remainder, which has the divisor's sign, even if it is zero.
template <class T>
struct Remainder : Operation<T> {
  template <class A>
  static A apply(A a, A b) {
    const A left_over = Fmod<T>::apply(a, b);
    if constexpr (Float<A>) {
      if (left_over == 0) return with_sign_of(A{0}, b);
    }
    return left_over != 0 && (left_over < 0) != (b < 0) ? static_cast<A>(left_over + b) : left_over;
  }
};

template <class T, int kLanes>
inline Pack<T, kLanes> operand(const char* data, const ElementwisePlan& plan, Item item,
                               int space) {
  using Packed = Pack<T, kLanes>;
  const char* const from = data + item.offset[space];
  const i64 step = plan.dims.lane_step[space];
  if (data && Packed::is_at(from, step, item.lanes)) return Packed::at(from);
  if (step) return Packed::gather(from, step, item.lanes);
  struct Constant {
    T copies[16 / sizeof(T)];
  };
  const T only =
      data ? *reinterpret_cast<const T*>(from) : bits_as<Constant>(plan.constant).copies[0];
  return Packed::of([&](int) { return only; });
}

template <class Op, int kLanes>
inline void elementwise(const char* a, const char* b, char* out, const ElementwisePlan& plan) {
  using T = typename Op::Element;
  const Item item = locate(plan.dims, u64{blockIdx.x} * kThreads + threadIdx.x);
  if (!item.lanes) return;
  const auto left = operand<T, kLanes>(a, plan, item, 0),
             right = operand<T, kLanes>(b, plan, item, 1);
  const auto results = Pack<decltype(Op::lower({}, 2)), kLanes>::of(
      [&](int i) { return Op::lower(Op::apply(Op::lift(left[i]), Op::lift(right[i])), 2); });
  results.store(out + item.offset[2], plan.dims.lane_step[2], item.lanes);
}

}  // namespace distops::DISTOPS_ISA
