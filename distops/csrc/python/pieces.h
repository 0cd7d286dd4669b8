#pragma once

#include <stdexcept>

#include "python/bindings.h"
#include "shm/move.h"

namespace distops::python {

inline shm::Piece bytes_of(nb::handle object) {
  if (object.is_none()) return {};
  auto* array = reinterpret_cast<PyArrayObject*>(object.ptr());
  if (!PyArray_Check(object.ptr()) || !PyArray_IS_C_CONTIGUOUS(array)) {
    throw std::logic_error("the transport was given something other than a contiguous array");
  }
  return {PyArray_BYTES(array), static_cast<size_t>(PyArray_NBYTES(array))};
}

}  // namespace distops::python
