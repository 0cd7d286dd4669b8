// The rank fold: one pass over several sources, combined from left to right.

#include "loops/blocks.h"
#include "loops/loops.h"

namespace distops::DISTOPS_ISA {
namespace {

// Folds whole blocks of N elements from `at` on, and returns where it stopped. A block is read
// from every source before it is written, so a destination may be a source.
template <int N, class T, class Op>
inline size_t fold_blocks(const char* const* sources, int count, T* dst, T* copy, size_t at,
                          size_t end) {
  using A = typename Op::template Accumulator<T>;
  for (; at + N <= end; at += N) {
    for (size_t line = 0; line + kLine <= N * sizeof(T); line += kLine) {
      claim_ahead(reinterpret_cast<char*>(dst), at * sizeof(T) + line, end * sizeof(T));
    }
    A total[N], next[N];
    load<N>(total, reinterpret_cast<const T*>(sources[0]) + at);
    for (int source = 1; source < count; ++source) {
      load<N>(next, reinterpret_cast<const T*>(sources[source]) + at);
      for (int i = 0; i < N; ++i) total[i] = Op::apply(total[i], next[i]);
    }
    for (int i = 0; i < N; ++i) total[i] = Op::finish(total[i], count);
    store<N>(dst + at, total);
    if (copy) store<N>(copy + at, total);
  }
  return at;
}

template <class T, class Op>
void fold(const char* const* sources, int count, char* dst, char* copy, size_t bytes) {
  // GCC unrolls loops of up to 16 turns before it vectorises, and then does so badly.
  constexpr int kBlock = sizeof(T) == 1 ? 64 : 32;
  T* const out = reinterpret_cast<T*>(dst);
  T* const second = reinterpret_cast<T*>(copy);
  const size_t end = bytes / sizeof(T);
  const size_t at = fold_blocks<kBlock, T, Op>(sources, count, out, second, 0, end);
  fold_blocks<1, T, Op>(sources, count, out, second, at, end);
}

template <class T, class Wrapping, class Avg>
Fold ordered_fold(ReduceOp op) {
  switch (op) {
    case ReduceOp::Sum:
      return fold<Wrapping, Sum>;
    case ReduceOp::Prod:
      return fold<Wrapping, Prod>;
    case ReduceOp::Max:
      return fold<T, Max>;
    case ReduceOp::Min:
      return fold<T, Min>;
    case ReduceOp::Avg:
      return fold<T, Avg>;
  }
  return nullptr;
}

template <class F>
Fold complex_fold(ReduceOp op) {
  switch (op) {
    case ReduceOp::Sum:
      return fold<F, Sum>;
    case ReduceOp::Prod:
      return fold<Complex<F>, Prod>;
    case ReduceOp::Avg:
      return fold<F, FloatAvg>;
    default:
      return nullptr;
  }
}

Fold bool_fold(ReduceOp op) {
  if (op == ReduceOp::Avg) return nullptr;
  return op == ReduceOp::Sum || op == ReduceOp::Max ? fold<Bool, Max> : fold<Bool, Min>;
}

}  // namespace

Fold find_fold(DType dtype, ReduceOp op) {
  switch (dtype) {
    case DType::Bool:
      return bool_fold(op);
    case DType::Int8:
      return ordered_fold<i8, u8, IntegerAvg<i64>>(op);
    case DType::Int16:
      return ordered_fold<i16, u16, IntegerAvg<i64>>(op);
    case DType::Int32:
      return ordered_fold<i32, u32, IntegerAvg<i64>>(op);
    case DType::Int64:
      return ordered_fold<i64, u64, IntegerAvg<i128>>(op);
    case DType::UInt8:
      return ordered_fold<u8, u8, IntegerAvg<i64>>(op);
    case DType::UInt16:
      return ordered_fold<u16, u16, IntegerAvg<i64>>(op);
    case DType::UInt32:
      return ordered_fold<u32, u32, IntegerAvg<i64>>(op);
    case DType::UInt64:
      return ordered_fold<u64, u64, IntegerAvg<i128>>(op);
    case DType::Float16:
      return ordered_fold<Half, Half, FloatAvg>(op);
    case DType::BFloat16:
      return ordered_fold<BFloat16, BFloat16, FloatAvg>(op);
    case DType::Float32:
      return ordered_fold<float, float, FloatAvg>(op);
    case DType::Float64:
      return ordered_fold<double, double, FloatAvg>(op);
    case DType::Complex64:
      return complex_fold<float>(op);
    case DType::Complex128:
      return complex_fold<double>(op);
  }
  return nullptr;
}

}  // namespace distops::DISTOPS_ISA
