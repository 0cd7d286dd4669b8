// Which operation a dtype and a ReduceOp stand for, in the rank fold and the local reduce alike.
#pragma once

#include "dtypes.h"
#include "ops.h"

namespace distops::DISTOPS_ISA {

// Each returns `Table::of<Op>`, or an empty value where the operation is not defined.

template <class Table, class T, class Wrapping, class Avg>
auto ordered_reduction(ReduceOp op) {
  switch (op) {
    case ReduceOp::Sum:
      return Table::template of<Sum<Wrapping>>;
    case ReduceOp::Prod:
      return Table::template of<Prod<Wrapping>>;
    case ReduceOp::Max:
      return Table::template of<Max<T>>;
    case ReduceOp::Min:
      return Table::template of<Min<T>>;
    default:
      return Table::template of<Avg>;
  }
}

template <class Table, class T>
auto complex_reduction(ReduceOp op) -> decltype(ordered_reduction<Table, u8, u8, Sum<u8>>(op)) {
  switch (op) {
    case ReduceOp::Sum:
      return Table::template of<Sum<T>>;
    case ReduceOp::Prod:
      return Table::template of<Prod<T>>;
    case ReduceOp::Avg:
      return Table::template of<FloatAvg<T>>;
    default:
      return {};
  }
}

template <class Table>
auto find_reduction(DType dtype, ReduceOp op)
    -> decltype(complex_reduction<Table, Complex<float>>(op)) {
  switch (dtype) {
    case DType::Bool:
      if (op == ReduceOp::Avg) return {};
      return op == ReduceOp::Sum || op == ReduceOp::Max ? Table::template of<Max<Bool>>
                                                        : Table::template of<Min<Bool>>;
    case DType::Int8:
      return ordered_reduction<Table, i8, u8, IntegerAvg<i8, i64>>(op);
    case DType::Int16:
      return ordered_reduction<Table, i16, u16, IntegerAvg<i16, i64>>(op);
    case DType::Int32:
      return ordered_reduction<Table, i32, u32, IntegerAvg<i32, i64>>(op);
    case DType::Int64:
      return ordered_reduction<Table, i64, u64, IntegerAvg<i64, i128>>(op);
    case DType::UInt8:
      return ordered_reduction<Table, u8, u8, IntegerAvg<u8, i64>>(op);
    case DType::UInt16:
      return ordered_reduction<Table, u16, u16, IntegerAvg<u16, i64>>(op);
    case DType::UInt32:
      return ordered_reduction<Table, u32, u32, IntegerAvg<u32, i64>>(op);
    case DType::UInt64:
      return ordered_reduction<Table, u64, u64, IntegerAvg<u64, i128>>(op);
    case DType::Float16:
      return ordered_reduction<Table, Half, Half, FloatAvg<Half>>(op);
    case DType::BFloat16:
      return ordered_reduction<Table, BFloat16, BFloat16, FloatAvg<BFloat16>>(op);
    case DType::Float32:
      return ordered_reduction<Table, float, float, FloatAvg<float>>(op);
    case DType::Float64:
      return ordered_reduction<Table, double, double, FloatAvg<double>>(op);
    case DType::Complex64:
      return complex_reduction<Table, Complex<float>>(op);
    case DType::Complex128:
      return complex_reduction<Table, Complex<double>>(op);
  }
  return {};
}

}  // namespace distops::DISTOPS_ISA
