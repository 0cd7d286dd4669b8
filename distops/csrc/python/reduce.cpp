#include "python/bindings.h"

namespace distops::python {

void bind_reduce(nb::module_&) {}

}  // namespace distops::python
