// Matrix products: their geometry, and the loops for those that BLAS would do slowly.
#pragma once

#include <optional>

#include "isa.h"
#include "kernels/view.h"

namespace distops {

enum class MatrixOp { None, Transpose, Vector };

struct Matrix {
  char* data;
  intptr_t row, column;  // strides in bytes
};

// out[m, n] = a[m, k] by b[k, n].
struct MatrixProduct {
  Matrix a, b, out;
  intptr_t m, n, k;
};

using Convert = void (*)(char* dst, intptr_t dst_stride, const char* src, intptr_t src_stride,
                         intptr_t count);

struct MatmulLoops {
  using Multiply = void (*)(const MatrixProduct&);
  Multiply (*find_multiply)(DType);
  Convert (*find_convert)(DType from, DType to);  // between float32 and the 16-bit floats, or null
};

DISTOPS_DECLARE_LOOPS(MatmulLoops, kMatmulLoops, matmul_loops)

// A batch of products.
class Matmul {
 public:
  struct Batch {
    intptr_t length, a, b, out;  // the strides are 0 where an operand is broadcast
  };

  // Returns false if the operands do not fit each other.
  bool set_operands(const View& a, MatrixOp op_a, const View& b, MatrixOp op_b);
  std::span<const intptr_t> result_shape() const { return {shape_, shape_ + ndim_}; }
  void set_out(const View& out);

  bool suits_blas() const;
  bool is_brief() const;
  void run() const;

  const MatrixProduct& first() const { return first_; }
  std::span<const Batch> batches() const { return {batches_, batches_ + batch_ndim_}; }

 private:
  void merge_batches();
  intptr_t count() const;
  double work_of_one() const { return 1.0 * first_.m * first_.n * first_.k; }
  MatrixProduct product_at(intptr_t index) const;

  DType dtype_;
  MatrixProduct first_;
  bool has_rows_, has_columns_;
  int ndim_, batch_ndim_;
  intptr_t shape_[kMaxDims];
  Batch batches_[kMaxDims];
};

}  // namespace distops
