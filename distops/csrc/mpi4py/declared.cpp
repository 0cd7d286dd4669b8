#include "mpi4py/declared.h"

#include <structmember.h>

namespace distops::python {
namespace {

// It lives as long as the process, since plans refer to its method.
struct Descriptor {
  PyObject_HEAD vectorcallfunc call;
  const Declared* method;
};

const Declared& method_of(PyObject* self) { return *reinterpret_cast<Descriptor*>(self)->method; }

PyObject* call(PyObject* descriptor, PyObject* const* given, size_t flagged, PyObject* keywords) {
  return for_python([&] {
    static Name native_name("_mpi_native"), connect("_connect");
    const Declared& method = method_of(descriptor);
    size_t count = PyVectorcall_NARGS(flagged);
    if (count-- == 0) checked(vectorcall(method.declaration, given, 0, keywords));
    const nb::handle self = *given++;
    nb::object native = native_name.of(self);
    if (native.is_none()) native = connect(self, method.name);
    Communicator& comm = Communicator::of(native);
    PyObject* arguments[Method::kMaxParameters];
    const bool is_arranged = method.arrange(given, count, keywords, arguments);
    const auto reject = [&] { method.reject(self, given, count, keywords); };
    if (method.verb < Declared::Verb::Send) {
      return call_collective(method, comm, is_arranged ? arguments : nullptr, reject);
    }
    if (!is_arranged) reject();
    return call_transfer(method, self, comm, arguments);
  });
}

PyObject* bind(PyObject* descriptor, PyObject* self, PyObject*) {
  return self && self != Py_None ? PyMethod_New(descriptor, self) : Py_NewRef(descriptor);
}

PyObject* get_declaration(PyObject* self, void*) {
  return method_of(self).declaration.inc_ref().ptr();
}

PyObject* get_from_declaration(PyObject* self, void* name) {
  return PyObject_GetAttrString(method_of(self).declaration.ptr(), static_cast<char*>(name));
}

PyGetSetDef passed_on(const char* name) {
  return {name, get_from_declaration, nullptr, nullptr, const_cast<char*>(name)};
}

}  // namespace

void bind_mpi4py(nb::module_& module) {
  bind_spec(module);
  bind_mpi_request(module);
  module.def("yield_core", yield_core);

  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(Descriptor, call), READONLY, nullptr}, {}};
  static PyGetSetDef properties[] = {{"__wrapped__", get_declaration, nullptr, nullptr, nullptr},
                                     passed_on("__name__"),
                                     passed_on("__qualname__"),
                                     passed_on("__doc__"),
                                     {}};
  static PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                                {Py_tp_descr_get, reinterpret_cast<void*>(bind)},
                                {Py_tp_members, members},
                                {Py_tp_getset, properties},
                                {}};
  static PyType_Spec spec = {"distops._core.MpiMethod", sizeof(Descriptor), 0,
                             Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR |
                                 Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                             slots};
  auto* const type =
      reinterpret_cast<PyTypeObject*>(checked(PyType_FromSpec(&spec)).release().ptr());
  module.def("declare_mpi_method",
             [type](nb::object declaration, int verb, int timing, int form, bool pickles) {
               nb::object object = checked(type->tp_alloc(type, 0));
               Descriptor& descriptor = *reinterpret_cast<Descriptor*>(object.ptr());
               descriptor.call = call;
               descriptor.method = new Declared{{declaration.attr("__name__"), declaration},
                                                static_cast<Declared::Verb>(verb),
                                                static_cast<Declared::Timing>(timing),
                                                static_cast<Spec::Form>(form),
                                                pickles};
               return object;
             });
}

}  // namespace distops::python
