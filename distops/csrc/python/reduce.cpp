// The entries of reduce and reduce_extreme. They decline what is not a valid call on a NumPy array
// with elements, and an `out` that overlaps it.

#include "kernels/reduce.h"

#include "python/caller.h"
#include "python/enums.h"
#include "python/ndarray.h"

namespace distops::python {
namespace {

enum class ExtremeOp { Argmin = 1, Argmax, Min, Max };

constexpr size_t kLongWorkElements = 16 << 10;

// Adds an axis to a bitmask, unless it is no axis or is there already.
bool add_axis(uint64_t& axes, nb::handle axis, int ndim) {
  if (!PyLong_CheckExact(axis.ptr())) return false;
  int overflow;
  const long number = PyLong_AsLongAndOverflow(axis.ptr(), &overflow);
  if (overflow || number < -ndim || number >= ndim) return false;
  const uint64_t bit = uint64_t{1} << (number < 0 ? number + ndim : number);
  return !(std::exchange(axes, axes | bit) & bit);
}

std::optional<uint64_t> axes_of(nb::handle axis, int ndim) {
  if (axis.is_none()) return ~uint64_t{0};
  uint64_t axes = 0;
  if (!PyTuple_CheckExact(axis.ptr()))
    return add_axis(axes, axis, ndim) ? std::optional(axes) : std::nullopt;
  for (nb::handle each : nb::borrow<nb::tuple>(axis)) {
    if (!add_axis(axes, each, ndim)) return std::nullopt;
  }
  return axes;
}

class ReducedShape {
 public:
  ReducedShape(const View& x, uint64_t axes, bool keepdims) {
    for (int dim = 0; dim < x.ndim(); ++dim) {
      const bool is_reduced = axes >> dim & 1;
      if (is_reduced) volume *= x.shape[dim];
      if (keepdims || !is_reduced) lengths_[ndim_++] = is_reduced ? 1 : x.shape[dim];
    }
  }
  operator Shape() const { return {lengths_, ndim_}; }

  size_t volume = 1;  // the elements behind each result

 private:
  size_t ndim_ = 0;
  npy_intp lengths_[NPY_MAXDIMS];
};

// A new result. One with no dimension is a NumPy scalar, and needs no array on the way.
class Fresh {
 public:
  Fresh(int type_number, DType dtype, Shape shape)
      : descr_(nb::steal(reinterpret_cast<PyObject*>(PyArray_DescrFromType(type_number)))),
        view{scalar_, dtype, {}, {}, false, true} {
    if (shape.empty()) return;
    array_ = new_array(descr(), shape);
    if (!array_.is_valid()) throw nb::python_error();
    view = *view_of(array_);
  }

  nb::object object() {
    if (array_.is_valid()) return array_;
    nb::object scalar = nb::steal(PyArray_Scalar(scalar_, descr(), nullptr));
    if (!scalar.is_valid()) throw nb::python_error();
    return scalar;
  }

 private:
  PyArray_Descr* descr() const { return reinterpret_cast<PyArray_Descr*>(descr_.ptr()); }

  nb::object descr_, array_;
  alignas(16) char scalar_[16];

 public:
  View view;
};

int type_number(nb::handle array) {
  return PyArray_TYPE(reinterpret_cast<PyArrayObject*>(array.ptr()));
}

void run(const Reduction& reduction) {
  if (reduction.x.size() < kLongWorkElements) return distops::reduce(reduction);
  // Without the GIL another thread could reshape the arrays, and free these lengths and strides.
  std::vector<intptr_t> kept;
  kept.reserve(4 * kMaxDims);
  Reduction own = reduction;
  for (std::span<const intptr_t>* numbers :
       {&own.x.shape, &own.x.strides, &own.out.shape, &own.out.strides}) {
    *numbers = {kept.insert(kept.end(), numbers->begin(), numbers->end()), numbers->size()};
  }
  PythonCaller caller;
  caller.before_long_work();
  distops::reduce(own);
}

class Reductions {
 public:
  Reductions(nb::dict ops, nb::dict extreme_ops) : ops_(ops), extreme_ops_(extreme_ops) {}

  // `scale` is 0 unless Python has checked it.
  nb::object reduce(nb::handle object, nb::handle op_object, nb::handle axis, nb::handle keepdims,
                    float scale, bool exact, nb::handle out) const {
    const std::optional<View> x = view_of(object);
    const std::optional<ReduceOp> op = ops_.read<ReduceOp>(op_object);
    if (!x || !op || x->size() == 0 || !PyBool_Check(keepdims.ptr())) return declined();
    const std::optional<uint64_t> axes = axes_of(axis, x->ndim());
    if (!axes) return declined();
    const ReducedShape shape(*x, *axes, keepdims.is(Py_True));
    const FindReducer find = exact ? exact_reducer_finder() : reducer_finder();
    const Reducer* const reducer = find(scale ? DType::Float32 : x->dtype, *op, shape.volume);
    if (!reducer) return declined();
    if (out.is_none()) {
      Fresh result(type_number(object), x->dtype, shape);
      run({*reducer, *x, *axes, result.view, scale});
      return result.object();
    }
    const std::optional<View> given = out_view(out, x->dtype, shape);
    if (!given || given->may_overlap(*x)) return declined();
    run({*reducer, *x, *axes, *given, scale});
    return nb::borrow(out);
  }

  nb::object extreme(nb::handle object, nb::handle dim, nb::handle op_object,
                     nb::handle keepdims) const {
    const std::optional<View> x = view_of(object);
    const std::optional<ExtremeOp> op = extreme_ops_.read<ExtremeOp>(op_object);
    uint64_t axes = 0;
    if (!x || !op || x->size() == 0 || !PyBool_Check(keepdims.ptr()) ||
        !add_axis(axes, dim, x->ndim()))
      return declined();
    const ReducedShape shape(*x, axes, keepdims.is(Py_True));
    const Reducer* const searcher =
        searcher_finder()(x->dtype, op == ExtremeOp::Argmax || op == ExtremeOp::Max);
    if (!searcher || shape.volume > INT32_MAX) return declined();
    Fresh indices(NPY_INT32, DType::Int32, shape);
    if (op <= ExtremeOp::Argmax) {
      run({*searcher, *x, axes, indices.view});
      return indices.object();
    }
    Fresh values(type_number(object), x->dtype, shape);
    run({*searcher, *x, axes, indices.view, 0, values.view.data});
    return nb::make_tuple(values.object(), indices.object());
  }

 private:
  const Spellings ops_, extreme_ops_;
};

// NumPy's argmax method is so quick on a small array that one Python frame would double the cost.
// So the public reduce_extreme is this function, and Python's is what it falls back on.
struct {
  const Reductions* reductions;
  PyObject* checked;
} front;

PyObject* reduce_extreme(PyObject*, PyObject* const* arguments, Py_ssize_t count, PyObject* names) {
  try {
    if (count == 3 && !names) {
      nb::object result =
          front.reductions->extreme(arguments[0], arguments[1], arguments[2], Py_False);
      if (!result.is(Py_NotImplemented)) return result.release().ptr();
    }
    return PyObject_Vectorcall(front.checked, arguments, count, names);
  } catch (nb::python_error& error) {
    error.restore();
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

PyMethodDef front_functions[] = {
    {"reduce_extreme", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(reduce_extreme)),
     METH_FASTCALL | METH_KEYWORDS,
     "reduce_extreme(x, dim, op, *, keepdims=False)\n--\n\n"
     "Return int32 `indices` for ARGMIN and ARGMAX, and `(values, indices)` for MIN and MAX.\n\n"
     "Ties go to the lowest index, and the first NaN wins."},
    {}};

}  // namespace

void bind_reduce(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<Reductions>(module, "Reductions")
      .def(nb::init<nb::dict, nb::dict>())
      .def("reduce", &Reductions::reduce, any, any, any, any, nb::arg(), nb::arg(), any)
      .def("extreme", &Reductions::extreme, any, any, any, any)
      .def("in_front_of",
           [module = nb::handle(module)](nb::handle self, nb::handle checked) {
             front = {nb::cast<const Reductions*>(self.inc_ref()), checked.inc_ref().ptr()};
             if (PyModule_AddFunctions(module.ptr(), front_functions) < 0) throw nb::python_error();
             return nb::getattr(module, "reduce_extreme");
           })
      .def_static("quantize", quantize);
}

}  // namespace distops::python
