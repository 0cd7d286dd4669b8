#pragma once

#include <string_view>

#include "python/bindings.h"

namespace distops::python {

// A collective of the express route on shared memory, callable without the binding library.
struct Shortcut {
  PyTypeObject* type;  // of `express`
  size_t arity;
  nb::object (*call)(PyObject* express, PyObject* const* arguments);
};

// Throws std::out_of_range if there is none of that name.
Shortcut shortcut_named(std::string_view name);

}  // namespace distops::python
