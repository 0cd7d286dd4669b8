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
