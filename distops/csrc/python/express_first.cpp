// ExpressFirst, the decorator of the Communicator's collectives. It offers a call to
// `self._express`, with every argument in the order of the method's parameters, and runs the method
// only if that declines. It is native because a Python frame is a fifth of a small collective.

#include <algorithm>
#include <stdexcept>

#include "python/express.h"

// It needs Python.h first.
#include <structmember.h>

namespace distops::python {
namespace {

constexpr size_t kMaxParameters = 8;

// Lives as long as the Communicator class, which is the whole process, and so is never freed.
struct ExpressFirst {
  PyObject_HEAD vectorcallfunc vectorcall;
  PyObject* attributes;  // the method's name, docstring and signature
  PyObject* weak_references;
  PyObject* method;
  PyObject* name;
  Shortcut shortcut;
  size_t positional;  // this and the two lists leave out `self`
  PyObject* parameters[kMaxParameters];
  PyObject* defaults[kMaxParameters];  // null where there is none

  // False for any call that Python would reject, and for keywords that are not interned.
  bool arrange(PyObject* const* given, size_t count, PyObject* keywords,
               PyObject** arguments) const {
    if (count > positional) return false;
    const size_t arity = shortcut.arity;
    for (size_t i = 0; i < arity; ++i) arguments[i] = i < count ? given[i] : defaults[i];
    for (Py_ssize_t k = 0; keywords && k < PyTuple_GET_SIZE(keywords); ++k) {
      size_t i = count;
      while (i < arity && parameters[i] != PyTuple_GET_ITEM(keywords, k)) ++i;
      if (i == arity) return false;
      arguments[i] = given[count + k];
    }
    return std::find(arguments, arguments + arity, nullptr) == arguments + arity;
  }
};

PyObject* express_attribute;

PyObject* take_shortcut(const Shortcut& shortcut, PyObject* express, PyObject* const* arguments) {
  try {
    return shortcut.call(express, arguments).release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

// References are counted by hand: at shutdown Python unwinds a daemon thread through this frame
// without the GIL, where no destructor may run.
PyObject* call(PyObject* callable, PyObject* const* given, size_t count_and_flag,
               PyObject* keywords) {
  const auto& self = *reinterpret_cast<ExpressFirst*>(callable);
  const size_t count = PyVectorcall_NARGS(count_and_flag);
  PyObject* arguments[1 + kMaxParameters];
  if (count > 0 && self.arrange(given + 1, count - 1, keywords, arguments + 1)) {
    PyObject* const express = arguments[0] = PyObject_GetAttr(given[0], express_attribute);
    if (!express) return nullptr;
    PyObject* const result =
        Py_IS_TYPE(express, self.shortcut.type)
            ? take_shortcut(self.shortcut, express, arguments + 1)
            : PyObject_VectorcallMethod(self.name, arguments, 1 + self.shortcut.arity, nullptr);
    Py_DECREF(express);
    if (result != Py_NotImplemented) return result;
    Py_DECREF(result);
  }
  return PyObject_Vectorcall(self.method, given, count_and_flag, keywords);
}

PyObject* bind_to_instance(PyObject* self, PyObject* instance, PyObject*) {
  return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

// To `inspect` and `mock` it is the function that it decorates.
PyObject* function_class(PyObject*, void*) { return Py_NewRef(&PyFunction_Type); }

PyObject* own_or_methods_attribute(PyObject* self, PyObject* name) {
  PyObject* const own = PyObject_GenericGetAttr(self, name);
  if (own || !PyErr_ExceptionMatches(PyExc_AttributeError)) return own;
  PyErr_Clear();
  return PyObject_GetAttr(reinterpret_cast<ExpressFirst*>(self)->method, name);
}

PyObject* pickle_by_name(PyObject* self, PyObject*) {
  return PyObject_GetAttrString(self, "__qualname__");
}

void read_parameters(ExpressFirst& self, nb::handle method) {
  const nb::object code = method.attr("__code__"), names = code.attr("co_varnames");
  self.positional = nb::cast<size_t>(code.attr("co_argcount")) - 1;
  const size_t arity = self.positional + nb::cast<size_t>(code.attr("co_kwonlyargcount"));
  if (arity != self.shortcut.arity || arity > kMaxParameters)
    throw std::invalid_argument("the method and its express route differ in their parameters");
  const nb::object trailing = method.attr("__defaults__"), named = method.attr("__kwdefaults__");
  const size_t required = self.positional - (trailing.is_none() ? 0 : nb::len(trailing));
  for (size_t i = 0; i < arity; ++i) {
    nb::object name = names[i + 1], value;
    if (i >= self.positional) {
      value = named[name];
    } else if (i >= required) {
      value = trailing[i - required];
    }
    self.parameters[i] = name.release().ptr();
    self.defaults[i] = value.release().ptr();
  }
}

PyMemberDef members[] = {
    {"__vectorcalloffset__", T_PYSSIZET, offsetof(ExpressFirst, vectorcall), READONLY, nullptr},
    {"__dictoffset__", T_PYSSIZET, offsetof(ExpressFirst, attributes), READONLY, nullptr},
    {"__weaklistoffset__", T_PYSSIZET, offsetof(ExpressFirst, weak_references), READONLY, nullptr},
    {}};
PyGetSetDef properties[] = {{"__dict__", PyObject_GenericGetDict, nullptr, nullptr, nullptr},
                            {"__class__", function_class, nullptr, nullptr, nullptr},
                            {}};
PyMethodDef methods[] = {{"__reduce__", pickle_by_name, METH_NOARGS, nullptr}, {}};
PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                       {Py_tp_descr_get, reinterpret_cast<void*>(bind_to_instance)},
                       {Py_tp_getattro, reinterpret_cast<void*>(own_or_methods_attribute)},
                       {Py_tp_members, members},
                       {Py_tp_methods, methods},
                       {Py_tp_getset, properties},
                       {}};
// The interpreter calls an immutable method descriptor without making a bound method.
PyType_Spec spec = {"distops._core.ExpressFirst", sizeof(ExpressFirst), 0,
                    Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR |
                        Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                    slots};

}  // namespace

void bind_express_first(nb::module_& module) {
  express_attribute = PyUnicode_InternFromString("_express");
  auto* const type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  if (!express_attribute || !type) throw nb::python_error();

  module.def("express_first", [type](nb::object method) {
    const nb::object decorated = nb::steal(PyType_GenericAlloc(type, 0));
    if (!decorated.is_valid()) throw nb::python_error();
    auto& self = *reinterpret_cast<ExpressFirst*>(decorated.ptr());
    self.vectorcall = call;
    self.method = method.inc_ref().ptr();
    self.name = nb::getattr(method, "__name__").release().ptr();
    self.shortcut = shortcut_named(nb::str(nb::handle(self.name)).c_str());
    read_parameters(self, method);
    return nb::module_::import_("functools").attr("update_wrapper")(decorated, method);
  });
}

}  // namespace distops::python
