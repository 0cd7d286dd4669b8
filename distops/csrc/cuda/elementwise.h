// An operation on matching elements. A thread takes one pack of them.
#pragma once

#include "cuda/layout.h"
#include "elementwise_ops.h"

namespace distops::DISTOPS_ISA {

struct ElementwisePlan {
  struct {
    u64 words[2];
  } constant;  // stands for an operand that is null
  i64 per_row;
  Dims dims;  // of a, b and out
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
  if (data)
    return Packed::load(data + item.offset[space], plan.dims.dim[0].step[space], item.lanes);
  struct Constant {
    T copies[16 / sizeof(T)];
  };
  Packed pack;
#pragma unroll
  for (T& lane : pack.lane) lane = bits_as<Constant>(plan.constant).copies[0];
  return pack;
}

template <class Op, int kLanes>
inline void elementwise(const char* a, const char* b, char* out, const ElementwisePlan& plan) {
  using T = typename Op::Element;
  const u64 number = u64{blockIdx.x} * kThreads + threadIdx.x;
  const Item item = locate(plan.dims, number, kLanes, plan.per_row);
  if (!item.lanes) return;
  const auto left = operand<T, kLanes>(a, plan, item, 0),
             right = operand<T, kLanes>(b, plan, item, 1);
  Pack<decltype(Op::lower({}, 2)), kLanes> results;
#pragma unroll
  for (int i = 0; i < kLanes; ++i) {
    results.lane[i] = Op::lower(Op::apply(Op::lift(left.lane[i]), Op::lift(right.lane[i])), 2);
  }
  results.store(out + item.offset[2], plan.dims.dim[0].step[2], item.lanes);
}

}  // namespace distops::DISTOPS_ISA
