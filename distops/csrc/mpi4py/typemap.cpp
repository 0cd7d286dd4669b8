#include "mpi4py/typemap.h"

namespace distops::python {

TypeMap::TypeMap(nb::str name, size_t size, intptr_t extent, nb::handle given_runs,
                 nb::handle given_dims, nb::object signature, nb::object descr)
    : name(std::move(name)), size(size), extent(extent) {
  if (PyArray_DescrCheck(descr.ptr()))
    dtype = arithmetic_dtype(reinterpret_cast<PyArray_Descr*>(descr.ptr()));
  const nb::object table =
      checked(PyArray_FROMANY(given_runs.ptr(), NPY_INTP, 2, 2, NPY_ARRAY_CARRAY_RO));
  auto* const array = reinterpret_cast<PyArrayObject*>(table.ptr());
  const Pair* const first = static_cast<const Pair*>(PyArray_DATA(array));
  runs.assign(first, first + PyArray_SIZE(array) / 2);
  for (nb::handle dim : given_dims) {
    dims.push_back({nb::cast<intptr_t>(dim[0]), nb::cast<intptr_t>(dim[1])});
  }
  if (!runs.empty()) lowest = highest = runs[0][0];
  for (const auto [offset, bytes] : runs) {
    lowest = std::min(lowest, offset), highest = std::max(highest, offset + bytes);
  }
  for (const auto [count, stride] : dims) (stride < 0 ? lowest : highest) += (count - 1) * stride;
  PyLong_Check(signature.ptr()) ? void(code = nb::cast<uint32_t>(signature))
                                : void(mixed = std::move(signature));
}

void TypeMap::add_to(Pieces& pieces, char* data, size_t count, nb::handle owner) const {
  if (count == 0 || size == 0) return;
  // MPI.BOTTOM is null, and its offsets are addresses.
  const auto at = [&](intptr_t offset) {
    return reinterpret_cast<char*>(reinterpret_cast<intptr_t>(data) + offset);
  };
  if (is_contiguous(count)) return void(pieces.add(at(runs[0][0]), size * count, owner));
  pieces.add_parts([&](Scattered& parts) {
    if (runs.size() > 1) {
      for (const auto [offset, bytes] : runs) parts.add(at(offset), bytes);
      return parts.repeat(count, extent);
    }
    Dims shape(1, count), strides(1, extent);
    for (const auto [length, stride] : dims) shape.push_back(length), strides.push_back(stride);
    parts.add(at(runs[0][0]), runs[0][1], shape, strides);
  });
}

}  // namespace distops::python
