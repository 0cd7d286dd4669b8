// What the binding files share. Bindings hold no arithmetic and write no error text.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL distops_numpy_api
#ifndef DISTOPS_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

namespace distops::python {

namespace nb = nanobind;

// An object that shares the ownership of `held`, to be the base of an array.
inline nb::capsule keeper_of(std::shared_ptr<const void> held) {
  using Held = decltype(held);
  return nb::capsule(new Held(std::move(held)),
                     [](void* it) noexcept { delete static_cast<Held*>(it); });
}

void bind_channel(nb::module_& module);
void bind_network(nb::module_& module);
void bind_region(nb::module_& module);
void bind_communicator(nb::module_& module);
void bind_mpi4py(nb::module_& module);
void bind_reduce(nb::module_& module);
void bind_elementwise(nb::module_& module);
void bind_matmul(nb::module_& module);
void bind_float_math(nb::module_& module);
void bind_mpi_exit(nb::module_& module);
void bind_torch_options(nb::module_& module);

}  // namespace distops::python
