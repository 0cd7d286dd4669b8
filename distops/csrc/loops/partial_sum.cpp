// The two ends of a float sum that is made in parts, with the arithmetic of the rank fold.

#include <cstring>

#include "loops/blocks.h"
#include "loops/loops.h"

namespace distops::DISTOPS_ISA {
namespace {

constexpr size_t kBlock = 32;

template <class Op>
void widen_all(const char* operands, char* parts, size_t bytes) {
  const auto* const from = reinterpret_cast<const typename Op::Element*>(operands);
  auto* const to = reinterpret_cast<typename Op::Accumulator*>(parts);
  const size_t count = bytes / sizeof(*from);
  size_t at = 0;
  for (; at + kBlock <= count; at += kBlock) lift<kBlock, Op>(to + at, from + at);
  for (; at < count; ++at) lift<1, Op>(to + at, from + at);
}

template <int N, class Op>
void finish_block(const char* totals, char* results, size_t at, int ranks) {
  typename Op::Accumulator block[N];  // the results may be the totals' very memory
  std::memcpy(block, totals + at * sizeof(block[0]), sizeof(block));
  lower<N, Op>(reinterpret_cast<typename Op::Element*>(results) + at, block, ranks);
}

template <class Op>
void finish_all(const char* totals, char* results, size_t bytes, int ranks) {
  const size_t count = bytes / sizeof(typename Op::Element);
  size_t at = 0;
  for (; at + kBlock <= count; at += kBlock) finish_block<kBlock, Op>(totals, results, at, ranks);
  for (; at < count; ++at) finish_block<1, Op>(totals, results, at, ranks);
}

template <class T>
PartialSum partial_sum(DType wide, ReduceOp op) {
  const auto average = op == ReduceOp::Avg ? finish_all<FloatAvg<T>> : nullptr;
  if constexpr (sizeof(T) == 2) {
    return {wide, widen_all<Sum<T>>, average ? average : finish_all<Sum<T>>};
  }
  return {wide, nullptr, average};
}

}  // namespace

// Complex numbers add by parts.
PartialSum find_partial_sum(DType dtype, ReduceOp op) {
  switch (dtype) {
    case DType::Float16:
      return partial_sum<Half>(DType::Float32, op);
    case DType::BFloat16:
      return partial_sum<BFloat16>(DType::Float32, op);
    case DType::Float32:
    case DType::Complex64:
      return partial_sum<float>(DType::Float32, op);
    default:
      return partial_sum<double>(DType::Float64, op);
  }
}

}  // namespace distops::DISTOPS_ISA
