// Reading torch.distributed's AllreduceOptions, whose getters cost as much as a small allreduce.
// torch/options.py uses this only once it has given the right answers for options of each kind.

#include "python/bindings.h"

namespace distops::python {
namespace {

// The first members of PyTorch's struct, and of the object in which pybind11 holds one.
struct Options {
  void* vtable;
  uint64_t references;
  uint8_t op;
  void* factor;
  int64_t timeout_ms;
  uint8_t is_async;
};
struct Instance {
  PyObject_HEAD const Options* value;
};

PyObject* blocking_op(PyObject*, PyObject* object) {
  const Options* const options = reinterpret_cast<Instance*>(object)->value;
  if (!options || options->is_async || options->timeout_ms > 0) Py_RETURN_NONE;
  return PyLong_FromLong(options->op);
}

}  // namespace

void bind_torch_options(nb::module_& module) {
  static PyMethodDef functions[] = {{"blocking_op", blocking_op, METH_O, nullptr}, {}};
  if (PyModule_AddFunctions(module.ptr(), functions)) throw nb::python_error();
}

}  // namespace distops::python
