#include "kernels/matmul.h"

#include <algorithm>

#include "float_mode.h"
#include "parallel.h"

namespace distops {
namespace {

// Work is counted in multiplications.
constexpr double kTinyWork = 64;             // less than BLAS's set-up for each matrix of a batch
constexpr double kCallWork = 512;            // less than a call of NumPy
constexpr double kConversionWork = 1 << 14;  // less than the calls that convert for BLAS
constexpr double kTaskWork = 1 << 18;
// With this few rows, reading the other operand for each costs less than converting it.
constexpr intptr_t kThinFloatRows = 4, kThinIntegerRows = 12;
constexpr intptr_t kTaskColumns = 2048;  // long runs, which the hardware prefetches

// An operand as its MatrixOp reads it. A vector is one row, or with `as_column` one column.
struct Operand {
  Operand(const View& view, MatrixOp op, bool as_column)
      : view(view), batch_ndim(view.ndim() - (op == MatrixOp::Vector ? 1 : 2)) {
    if (batch_ndim < 0) return;
    const bool vector = op == MatrixOp::Vector;
    rows = vector ? 1 : view.shape[batch_ndim];
    columns = view.shape.back();
    matrix = {view.data, vector ? 0 : view.strides[batch_ndim], view.strides.back()};
    if (vector ? as_column : op == MatrixOp::Transpose) {
      std::swap(rows, columns);
      std::swap(matrix.row, matrix.column);
    }
  }

  // Batch dimensions are counted from the last, which is 1.
  intptr_t length(int back) const { return back > batch_ndim ? 1 : view.shape[batch_ndim - back]; }
  intptr_t stride(int back) const {
    return length(back) == 1 ? 0 : view.strides[batch_ndim - back];
  }

  const View& view;
  int batch_ndim;
  intptr_t rows = 0, columns = 0;
  Matrix matrix{};
};

// The same products with the operands' roles exchanged, if that gives fewer rows than columns.
MatrixProduct with_fewer_rows(const MatrixProduct& p) {
  if (p.m <= p.n) return p;
  const auto flipped = [](const Matrix& x) { return Matrix{x.data, x.column, x.row}; };
  return {flipped(p.b), flipped(p.a), flipped(p.out), p.n, p.m, p.k};
}

}  // namespace

bool Matmul::set_operands(const View& a, MatrixOp op_a, const View& b, MatrixOp op_b) {
  const Operand left(a, op_a, false), right(b, op_b, true);
  if (a.dtype != b.dtype || left.batch_ndim < 0 || right.batch_ndim < 0 ||
      left.columns != right.rows)
    return false;
  dtype_ = a.dtype;
  first_ = {left.matrix, right.matrix, {}, left.rows, right.columns, left.columns};
  ndim_ = batch_ndim_ = std::max(left.batch_ndim, right.batch_ndim);
  for (int dim = 0; dim < batch_ndim_; ++dim) {
    const int back = batch_ndim_ - dim;
    shape_[dim] = left.length(back) == 1 ? right.length(back) : left.length(back);
    if (right.length(back) != 1 && right.length(back) != shape_[dim]) return false;
    batches_[dim] = {shape_[dim], left.stride(back), right.stride(back), 0};
  }
  has_rows_ = op_a != MatrixOp::Vector;
  has_columns_ = op_b != MatrixOp::Vector;
  if (has_rows_) shape_[ndim_++] = first_.m;
  if (has_columns_) shape_[ndim_++] = first_.n;
  return true;
}

void Matmul::set_out(const View& out) {
  first_.out = {out.data, has_rows_ ? out.strides[batch_ndim_] : 0,
                has_columns_ ? out.strides.back() : 0};
  int kept = 0;
  for (int dim = 0; dim < batch_ndim_; ++dim) {
    batches_[dim].out = out.strides[dim];
    if (batches_[dim].length != 1) batches_[kept++] = batches_[dim];
  }
  batch_ndim_ = kept;
  if (out.size()) merge_batches();
}

// A batch that shares one operand is a single larger product, which reads that operand once.
void Matmul::merge_batches() {
  const auto merge = [](intptr_t& length, intptr_t& stride, intptr_t& out_stride,
                        const Batch& batch, intptr_t batch_stride) {
    if (length == 1) {
      stride = batch_stride;
      out_stride = batch.out;
    } else if (batch_stride != length * stride || batch.out != length * out_stride) {
      return false;
    }
    length *= batch.length;
    return true;
  };
  for (MatrixProduct& p = first_; batch_ndim_; --batch_ndim_) {
    const Batch& last = batches_[batch_ndim_ - 1];
    if (!(last.b == 0 && merge(p.m, p.a.row, p.out.row, last, last.a)) &&
        !(last.a == 0 && merge(p.n, p.b.column, p.out.column, last, last.b)))
      return;
  }
}

bool Matmul::suits_blas() const {
  const double work = work_of_one() * count();
  if (work_of_one() <= kTinyWork || work <= kCallWork) return false;
  if (dtype_ >= DType::Float32) return true;
  const MatrixProduct p = with_fewer_rows(first_);
  const intptr_t item = itemsize(dtype_);
  const bool vectorises = p.b.column == item || (p.a.column == item && p.b.row == item);
  const bool thin = p.m <= (dtype_ >= DType::Float16 ? kThinFloatRows : kThinIntegerRows);
  return work > kConversionWork && !(thin && vectorises);
}

bool Matmul::is_brief() const {
  return 1.0 * first_.m * first_.n * (first_.k + 1) * count() <= kConversionWork;
}

void Matmul::run() const {
  const intptr_t products = count();
  if (!products || !first_.m || !first_.n) return;
  const MatmulLoops::Multiply multiply = matmul_loops().find_multiply(dtype_);
  if (is_brief()) {
    const StandardFloatMode mode;
    for (intptr_t index = 0; index < products; ++index) multiply(product_at(index));
    return;
  }
  // A task is several whole products, or some columns of one.
  const intptr_t columns = std::max(first_.m, first_.n);
  const intptr_t pieces = (columns + kTaskColumns - 1) / kTaskColumns;
  const intptr_t group = 1 + static_cast<intptr_t>(kTaskWork / (work_of_one() + 1));
  parallel_for((products + group - 1) / group * pieces, [&](size_t task) {
    const intptr_t begin = task / pieces * group, column = task % pieces * kTaskColumns;
    for (intptr_t index = begin; index < std::min(begin + group, products); ++index) {
      MatrixProduct p = with_fewer_rows(product_at(index));
      p.b.data += column * p.b.column;
      p.out.data += column * p.out.column;
      p.n = std::min(kTaskColumns, columns - column);
      multiply(p);
    }
  });
}

intptr_t Matmul::count() const {
  intptr_t count = 1;
  for (const Batch& batch : batches()) count *= batch.length;
  return count;
}

MatrixProduct Matmul::product_at(intptr_t index) const {
  MatrixProduct p = first_;
  for (int dim = batch_ndim_ - 1; dim >= 0; --dim) {
    const Batch& batch = batches_[dim];
    const intptr_t at = dim ? index % batch.length : index;
    if (dim) index /= batch.length;
    p.a.data += at * batch.a;
    p.b.data += at * batch.b;
    p.out.data += at * batch.out;
  }
  return p;
}

}  // namespace distops
