// NumPy arrays that the core can use as they are.
#pragma once

#include <algorithm>
#include <cstring>
#include <optional>
#include <span>

#include "kernels/view.h"
#include "python/bindings.h"

namespace distops::python {

using Shape = std::span<const npy_intp>;

inline std::optional<DType> arithmetic_dtype(const PyArray_Descr* descr) {
  switch (descr->type_num) {
    case NPY_BOOL:
      return DType::Bool;
    case NPY_BYTE:
      return DType::Int8;
    case NPY_SHORT:
      return DType::Int16;
    case NPY_INT:
      return DType::Int32;
    case NPY_LONG:
    case NPY_LONGLONG:
      return DType::Int64;
    case NPY_UBYTE:
      return DType::UInt8;
    case NPY_USHORT:
      return DType::UInt16;
    case NPY_UINT:
      return DType::UInt32;
    case NPY_ULONG:
    case NPY_ULONGLONG:
      return DType::UInt64;
    case NPY_HALF:
      return DType::Float16;
    case NPY_FLOAT:
      return DType::Float32;
    case NPY_DOUBLE:
      return DType::Float64;
    case NPY_CFLOAT:
      return DType::Complex64;
    case NPY_CDOUBLE:
      return DType::Complex128;
  }
  if (std::strcmp(descr->typeobj->tp_name, "ml_dtypes.bfloat16") == 0) return DType::BFloat16;
  return std::nullopt;
}

// A borrowed ndarray that is contiguous, aligned, in native order and of an arithmetic dtype.
struct Plain {
  PyArray_Descr* descr;
  DType dtype;
  Shape shape;
  char* data;
  size_t bytes;

  static std::optional<Plain> from(nb::handle object, int flags = NPY_ARRAY_CARRAY_RO) {
    if (!PyArray_CheckExact(object.ptr())) return std::nullopt;
    auto* array = reinterpret_cast<PyArrayObject*>(object.ptr());
    const std::optional<DType> dtype = arithmetic_dtype(PyArray_DESCR(array));
    if (!dtype || !PyArray_CHKFLAGS(array, flags) || PyArray_ISBYTESWAPPED(array))
      return std::nullopt;
    const Shape shape(PyArray_DIMS(array), PyArray_NDIM(array));
    size_t bytes = itemsize(*dtype);
    for (npy_intp length : shape) bytes *= length;
    return Plain{PyArray_DESCR(array), *dtype, shape, PyArray_BYTES(array), bytes};
  }

  static std::optional<Plain> writable(nb::handle object) { return from(object, NPY_ARRAY_CARRAY); }
};

// A borrowed ndarray of an arithmetic dtype, in any layout.
inline std::optional<View> view_of(nb::handle object) {
  if (!PyArray_CheckExact(object.ptr())) return std::nullopt;
  auto* array = reinterpret_cast<PyArrayObject*>(object.ptr());
  const std::optional<DType> dtype = arithmetic_dtype(PyArray_DESCR(array));
  if (!dtype) return std::nullopt;
  const size_t ndim = PyArray_NDIM(array);
  return View{PyArray_BYTES(array),         *dtype,
              {PyArray_DIMS(array), ndim},  {PyArray_STRIDES(array), ndim},
              PyArray_ISBYTESWAPPED(array), PyArray_ISALIGNED(array) != 0};
}

// An `out` that can take a result of this dtype and shape.
inline std::optional<View> out_view(nb::handle object, DType dtype, Shape shape) {
  const std::optional<View> out = view_of(object);
  if (!out || out->dtype != dtype || !std::ranges::equal(out->shape, shape) ||
      !PyArray_ISWRITEABLE(reinterpret_cast<PyArrayObject*>(object.ptr())))
    return std::nullopt;
  for (int dim = 0; dim < out->ndim(); ++dim) {
    if (shape[dim] > 1 && out->strides[dim] == 0) return std::nullopt;
  }
  return out;
}

inline std::optional<int> int_below(nb::handle object, int limit) {
  if (!PyLong_CheckExact(object.ptr())) return std::nullopt;
  int overflow;
  const long value = PyLong_AsLongAndOverflow(object.ptr(), &overflow);
  if (value < 0 || value >= limit) return std::nullopt;
  return static_cast<int>(value);
}

// What a native entry returns, having done nothing, for Python to check and convert the arguments.
inline nb::object declined() { return nb::borrow(Py_NotImplemented); }

// Null, with the Python error set, when there is no memory.
inline nb::object new_array(PyArray_Descr* descr, Shape shape) {
  Py_INCREF(descr);
  return nb::steal(PyArray_NewFromDescr(&PyArray_Type, descr, static_cast<int>(shape.size()),
                                        shape.data(), nullptr, nullptr, 0, nullptr));
}

}  // namespace distops::python
