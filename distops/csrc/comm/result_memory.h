#pragma once

#include "python/ndarray.h"

namespace distops::python {

// A new array for a result. It is an ordinary one that owns its data, but a large one comes from
// transport/memory.h.
nb::object new_result(PyArray_Descr* descr, Shape shape);

}  // namespace distops::python
