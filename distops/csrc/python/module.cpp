#define DISTOPS_IMPORTS_NUMPY
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "isa.h"
#include "parallel.h"
#include "python/bindings.h"

NB_MODULE(_core, module) {
  using namespace distops;
  if (PyArray_ImportNumPyAPI() < 0) throw nanobind::python_error();
  // A communicator that is still open when the interpreter ends is no leak.
  nanobind::set_leak_warnings(false);

  module.def("instruction_sets", instruction_sets);
  module.def("instruction_set", instruction_set);
  module.def("use_instruction_set", use_instruction_set);
  module.def("threads", threads);
  module.def("set_threads", set_threads);
  python::bind_channel(module);
  python::bind_network(module);
  python::bind_region(module);
  python::bind_communicator(module);
  python::bind_mpi4py(module);
  python::bind_reduce(module);
  python::bind_elementwise(module);
  python::bind_matmul(module);
  python::bind_float_math(module);
  python::bind_mpi_exit(module);
  python::bind_torch_options(module);
}
