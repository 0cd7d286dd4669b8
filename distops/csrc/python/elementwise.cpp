#include "python/bindings.h"

namespace distops::python {

void bind_elementwise(nb::module_&) {}

}  // namespace distops::python
