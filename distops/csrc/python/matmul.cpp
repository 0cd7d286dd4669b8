#include "python/bindings.h"

namespace distops::python {

void bind_matmul(nb::module_&) {}

}  // namespace distops::python
