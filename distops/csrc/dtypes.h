// The codes that Python and the core share.
#pragma once

namespace distops {

// In the order of ARITHMETIC in dtypes.py.
enum class DType {
  Bool,
  Int8,
  Int16,
  Int32,
  Int64,
  UInt8,
  UInt16,
  UInt32,
  UInt64,
  Float16,
  BFloat16,
  Float32,
  Float64,
  Complex64,
  Complex128,
};

// ReduceOperation, less NONE, and then BitwiseOperation.
enum class ReduceOp { Sum, Prod, Max, Min, Avg, BitAnd = 6, BitOr, BitXor };

constexpr unsigned itemsize(DType dtype) {
  constexpr unsigned sizes[] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8, 8, 16};
  return sizes[static_cast<int>(dtype)];
}

}  // namespace distops
