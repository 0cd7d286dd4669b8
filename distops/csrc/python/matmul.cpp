// The native entry of matrix_multiply.

#include "kernels/matmul.h"

#include "float_mode.h"
#include "python/bindings.h"
#include "python/caller.h"
#include "python/enums.h"
#include "python/ndarray.h"

namespace distops::python {
namespace {

PyArrayObject* as_array(nb::handle object) {
  return reinterpret_cast<PyArrayObject*>(object.ptr());
}

nb::object or_throw(nb::object made) {
  if (!made.is_valid()) throw nb::python_error();
  return made;
}

// A view of `owner` with the batches' dimensions, of length 1 where it is broadcast, and two more.
nb::object matrices(nb::handle owner, const Matmul& matmul, intptr_t Matmul::Batch::* stride,
                    const Matrix& matrix, intptr_t rows, intptr_t columns) {
  npy_intp shape[kMaxDims + 2], strides[kMaxDims + 2];
  int ndim = 0;
  const auto add = [&](intptr_t length, intptr_t step) {
    shape[ndim] = length;
    strides[ndim++] = step;
  };
  for (const Matmul::Batch& batch : matmul.batches())
    add(batch.*stride ? batch.length : 1, batch.*stride);
  // NumPy takes a matrix to BLAS only if even the strides that it never steps by look usual.
  const intptr_t item = PyArray_ITEMSIZE(as_array(owner));
  const intptr_t column = columns == 1 ? item : matrix.column;
  add(rows, rows == 1 ? columns * column : matrix.row);
  add(columns, column);
  PyArray_Descr* const descr = PyArray_DESCR(as_array(owner));
  Py_INCREF(descr);
  const int flags = PyArray_FLAGS(as_array(owner)) & NPY_ARRAY_WRITEABLE;
  nb::object view = or_throw(nb::steal(PyArray_NewFromDescr(&PyArray_Type, descr, ndim, shape,
                                                            strides, matrix.data, flags, nullptr)));
  if (PyArray_SetBaseObject(as_array(view), owner.inc_ref().ptr()) < 0) throw nb::python_error();
  return view;
}

class Entry {
 public:
  // `blas(a, b, out)` is given the products that suit it, as stacks of matrices.
  Entry(nb::dict ops, nb::object blas) : ops_(ops), blas_(blas) {}

  nb::object multiply(nb::handle a, nb::handle b, nb::handle op_a, nb::handle op_b,
                      nb::handle out) const {
    const std::optional<View> left = view_of(a), right = view_of(b);
    const auto left_op = ops_.read<MatrixOp>(op_a), right_op = ops_.read<MatrixOp>(op_b);
    Matmul matmul;
    if (!left || !right || !left_op || !right_op || !left->loops_can_use_it() ||
        !right->loops_can_use_it() || !matmul.set_operands(*left, *left_op, *right, *right_op))
      return declined();

    const bool fresh = out.is_none();
    nb::object result = fresh
                            ? or_throw(new_array(PyArray_DESCR(as_array(a)), matmul.result_shape()))
                            : nb::borrow(out);
    const std::optional<View> target =
        fresh ? view_of(result) : out_view(out, left->dtype, matmul.result_shape());
    if (!fresh && (!target || !target->loops_can_use_it() || target->may_overlap(*left) ||
                   target->may_overlap(*right)))
      return declined();
    matmul.set_out(*target);

    if (matmul.suits_blas()) {
      const MatrixProduct& p = matmul.first();
      const StandardFloatMode mode;
      may_take_gil([&] {
        blas_(matrices(a, matmul, &Matmul::Batch::a, p.a, p.m, p.k),
              matrices(b, matmul, &Matmul::Batch::b, p.b, p.k, p.n),
              matrices(result, matmul, &Matmul::Batch::out, p.out, p.m, p.n));
      });
    } else if (matmul.is_brief()) {
      matmul.run();
    } else {
      PythonCaller caller;
      caller.before_long_work();
      matmul.run();
    }
    return fresh ? or_throw(nb::steal(PyArray_Return(as_array(result.release())))) : result;
  }

 private:
  Spellings ops_;
  nb::object blas_;
};

// Copies between aligned, native arrays of float32 and of a 16-bit float.
void convert(nb::handle src, nb::handle dst) {
  const Convert loop =
      matmul_loops().find_convert(view_of(src).value().dtype, view_of(dst).value().dtype);
  if (!loop) throw nb::next_overload();
  PyArrayObject* operands[] = {as_array(src), as_array(dst)};
  npy_uint32 access[] = {NPY_ITER_READONLY, NPY_ITER_WRITEONLY};
  NpyIter* const iterator = NpyIter_MultiNew(2, operands, NPY_ITER_EXTERNAL_LOOP, NPY_KEEPORDER,
                                             NPY_NO_CASTING, access, nullptr);
  if (!iterator) throw nb::python_error();
  NpyIter_IterNextFunc* const next = NpyIter_GetIterNext(iterator, nullptr);
  char** const data = NpyIter_GetDataPtrArray(iterator);
  const npy_intp* const strides = NpyIter_GetInnerStrideArray(iterator);
  const npy_intp* const count = NpyIter_GetInnerLoopSizePtr(iterator);
  {
    PythonCaller caller;
    caller.before_long_work();
    do loop(data[1], strides[1], data[0], strides[0], *count);
    while (next(iterator));
  }
  NpyIter_Deallocate(iterator);
}

}  // namespace

void bind_matmul(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<Entry>(module, "Matmul")
      .def(nb::init<nb::dict, nb::object>())
      .def("multiply", &Entry::multiply, any, any, any, any, any)
      .def_static("convert", convert);
}

}  // namespace distops::python
