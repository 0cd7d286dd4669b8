// Calling Python from the front end, which leaves to it unusual arguments and all error text.
#pragma once

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "python/caller.h"
#include "python/ndarray.h"

namespace distops::python {

[[noreturn, gnu::cold, gnu::noinline]] inline void throw_python_error() {
  throw nb::python_error();
}

inline nb::object checked(PyObject* fresh) {
  if (!fresh) throw_python_error();
  return nb::steal(fresh);
}

inline PyObject* vectorcall(nb::handle function, PyObject* const* arguments, size_t count,
                            PyObject* keywords = nullptr) {
  PyObject* result = nullptr;
  may_take_gil([&] { result = PyObject_Vectorcall(function.ptr(), arguments, count, keywords); });
  return result;
}

// Calls `call` with the arguments as Python's, and their count.
template <class Call, class... Arguments>
nb::object call_with(Call call, Arguments&&... arguments) {
  const nb::object held[] = {nb::object(), nb::cast(std::forward<Arguments>(arguments))...};
  PyObject *raw[std::size(held)], *result = nullptr;
  for (size_t i = 0; i < std::size(held); ++i) raw[i] = held[i].ptr();
  may_take_gil(
      [&] { result = call(raw + 1, sizeof...(arguments) | PY_VECTORCALL_ARGUMENTS_OFFSET); });
  return checked(result);
}

template <class... Arguments>
nb::object invoke(nb::handle function, Arguments&&... arguments) {
  const auto call = [&](PyObject** raw, size_t count) {
    return PyObject_Vectorcall(function.ptr(), raw, count, nullptr);
  };
  return call_with(call, std::forward<Arguments>(arguments)...);
}

// A name that is looked up often. These two are for static variables, and never let go.
class Name {
 public:
  constexpr Name(const char* text) : text_(text) {}
  nb::handle get() {
    if (!interned_) [[unlikely]]
      intern();
    return interned_;
  }
  nb::object of(nb::handle object) { return checked(PyObject_GetAttr(object.ptr(), get().ptr())); }
  template <class... Arguments>
  nb::object operator()(nb::handle object, Arguments&&... arguments) {
    const auto call = [name = get()](PyObject** raw, size_t count) {
      return PyObject_VectorcallMethod(name.ptr(), raw, count, nullptr);
    };
    return call_with(call, object, std::forward<Arguments>(arguments)...);
  }

 private:
  [[gnu::cold, gnu::noinline]] void intern() {
    interned_ = checked(PyUnicode_InternFromString(text_)).release().ptr();
  }

  const char* text_;
  PyObject* interned_ = nullptr;
};

// Something of a module's, which is imported on first use.
class Imported {
 public:
  constexpr Imported(const char* module, const char* name) : module_(module), name_(name) {}
  nb::handle get() {
    if (!object_) [[unlikely]]
      load();
    return object_;
  }
  template <class... Arguments>
  nb::object operator()(Arguments&&... arguments) {
    return invoke(get(), std::forward<Arguments>(arguments)...);
  }

 private:
  [[gnu::cold, gnu::noinline]] void load() {
    object_ = nb::getattr(nb::module_::import_(module_), name_).release().ptr();
  }

  const char *module_, *name_;
  PyObject* object_ = nullptr;
};

// Null unless the program has imported it.
inline nb::handle loaded_module(Name& name) {
  PyObject* const module = PyDict_GetItemWithError(PyImport_GetModuleDict(), name.get().ptr());
  return module == Py_None ? nullptr : module;
}

// Raises the error that a function of comm/messages.py words.
template <class... Arguments>
[[noreturn, gnu::cold, gnu::noinline]] void complain(const char* name, Arguments&&... arguments) {
  const nb::object error =
      Imported("distops.comm.messages", name)(std::forward<Arguments>(arguments)...);
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

// The exception that a `catch (...)` has caught.
[[gnu::cold, gnu::noinline]] inline nb::object caught() {
  try {
    throw;
  } catch (nb::python_error& error) {
    return nb::borrow(error.value());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nb::borrow(nb::python_error().value());
}

// These raise an exception again, as it is.
inline std::nullptr_t restore(nb::handle error) {
  PyErr_Restore(Py_NewRef(error.type().ptr()), Py_NewRef(error.ptr()),
                PyException_GetTraceback(error.ptr()));
  return nullptr;
}
[[noreturn, gnu::cold, gnu::noinline]] inline void raise_again(nb::handle error) {
  restore(error);
  throw nb::python_error();
}

inline bool is_a(nb::handle error, nb::handle type) {
  return PyErr_GivenExceptionMatches(error.ptr(), type.ptr());
}

inline void check_signals() {
  int status = 0;
  may_take_gil([&] { status = PyErr_CheckSignals(); });
  if (status) throw nb::python_error();
}

// Runs `body` as a function of Python's C interface.
template <class Body>
PyObject* for_python(Body body) {
  try {
    return body().release().ptr();
  } catch (...) {
    return restore(caught());
  }
}

template <class Function>
PyCFunction c_function(Function function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function));
}

inline std::string_view text_of(nb::handle bytes) {
  return {PyBytes_AS_STRING(bytes.ptr()), static_cast<size_t>(PyBytes_GET_SIZE(bytes.ptr()))};
}

inline char* data_of(nb::handle array) {
  return PyArray_BYTES(reinterpret_cast<PyArrayObject*>(array.ptr()));
}

inline nb::object bytes_from(std::string_view text) {
  return checked(PyBytes_FromStringAndSize(text.data(), text.size()));
}

inline nb::object tuple_from(Shape shape) {
  return checked(PyArray_IntTupleFromIntp(static_cast<int>(shape.size()), shape.data()));
}

}  // namespace distops::python
