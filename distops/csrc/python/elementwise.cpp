#include "kernels/elementwise.h"

#include "parallel.h"
#include "python/caller.h"
#include "python/enums.h"
#include "python/ndarray.h"

namespace distops::python {
namespace {

// The shape that both broadcast to, held in `lengths`.
std::optional<Shape> broadcast(Shape a, Shape b, npy_intp (&lengths)[kMaxDims]) {
  if (a.size() < b.size()) std::swap(a, b);
  std::ranges::copy(a, lengths);
  npy_intp* length = lengths + (a.size() - b.size());
  for (npy_intp other : b) {
    if (*length == 1) *length = other;
    if (other != 1 && other != *length) return std::nullopt;
    ++length;
  }
  return Shape(lengths, a.size());
}

bool is_plainly_safe(const View& operand, const View& out) {
  return !operand.may_overlap(out) || (operand.data == out.data && operand.dtype == out.dtype &&
                                       std::ranges::equal(operand.shape, out.shape) &&
                                       std::ranges::equal(operand.strides, out.strides));
}

nb::object new_result(nb::handle operand, DType dtype, Shape shape) {
  const int type = dtype == DType::Bool
                       ? NPY_BOOL
                       : PyArray_TYPE(reinterpret_cast<PyArrayObject*>(operand.ptr()));
  PyArray_Descr* const descr = PyArray_DescrFromType(type);
  const nb::object owner = nb::steal(reinterpret_cast<PyObject*>(descr));
  nb::object result = new_array(descr, shape);
  if (!result) throw nb::python_error();
  return result;
}

class Elementwise {
 public:
  explicit Elementwise(nb::dict ops) : ops_(ops) {}

  // `order` is None, or the WriteOrder that Python found safe for operands that overlap `out`.
  nb::object run(nb::handle a_object, nb::handle b_object, nb::handle op_object,
                 nb::handle out_object, nb::handle order) const {
    const std::optional<ElementwiseOp> op = ops_.read<ElementwiseOp>(op_object);
    const std::optional<View> a = view_of(a_object), b = view_of(b_object);
    if (!op || !a || !b || a->dtype != b->dtype) return declined();
    const ElementwiseLoop loop = elementwise_loops().find(a->dtype, *op);
    npy_intp lengths[kMaxDims];
    const std::optional<Shape> shape = broadcast(a->shape, b->shape, lengths);
    if (!loop || !shape) return declined();

    const DType dtype = *op >= ElementwiseOp::Equal ? DType::Bool : a->dtype;
    const bool fresh = out_object.is_none();
    nb::object result = fresh ? new_result(a_object, dtype, *shape) : nb::borrow(out_object);
    const std::optional<View> out = fresh ? view_of(result) : out_view(result, dtype, *shape);
    if (!out) return declined();
    if (!fresh && order.is_none() && !(is_plainly_safe(*a, *out) && is_plainly_safe(*b, *out))) {
      return declined();
    }

    const WriteOrder write_order{order.is_none() ? 0 : nb::cast<int>(order)};
    PythonCaller caller;
    if (out->size() * itemsize(a->dtype) >= kParallelBytes) caller.before_long_work();
    elementwise(loop, *a, *b, *out, write_order);
    caller.hold_gil();
    return result;
  }

 private:
  Spellings ops_;
};

}  // namespace

void bind_elementwise(nb::module_& module) {
  nb::class_<Elementwise>(module, "Elementwise")
      .def(nb::init<nb::dict>())
      .def("run", &Elementwise::run, nb::arg().none(), nb::arg().none(), nb::arg().none(),
           nb::arg().none(), nb::arg().none());
}

}  // namespace distops::python
