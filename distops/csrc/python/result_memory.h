#pragma once

#include "python/ndarray.h"

namespace distops::python {

// A new array for a collective's result. It is an ordinary one that owns its data, but a large one
// starts on a cache line and may reuse the memory of an earlier result, because the kernel takes
// longer to supply fresh pages than the collective takes to fill them.
// Null, with the Python error set, when there is no memory.
nb::object new_result(PyArray_Descr* descr, Shape shape);

}  // namespace distops::python
