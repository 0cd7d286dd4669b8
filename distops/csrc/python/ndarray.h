// NumPy arrays that the core can use as they are.
#pragma once

#include <cstring>
#include <optional>
#include <span>

#include "dtypes.h"
#include "python/bindings.h"

namespace distops::python {

using Shape = std::span<const npy_intp>;

inline std::optional<DType> arithmetic_dtype(const PyArray_Descr* descr) {
  if (!PyArray_ISNBO(descr->byteorder)) return std::nullopt;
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
    if (!dtype || !PyArray_CHKFLAGS(array, flags)) return std::nullopt;
    const Shape shape(PyArray_DIMS(array), PyArray_NDIM(array));
    size_t bytes = itemsize(*dtype);
    for (npy_intp length : shape) bytes *= length;
    return Plain{PyArray_DESCR(array), *dtype, shape, PyArray_BYTES(array), bytes};
  }

  static std::optional<Plain> writable(nb::handle object) { return from(object, NPY_ARRAY_CARRAY); }

  bool overlaps(const Plain& other) const {
    return data < other.data + other.bytes && other.data < data + bytes;
  }
};

// Null, with the Python error set, when there is no memory.
inline nb::object new_array(PyArray_Descr* descr, Shape shape) {
  Py_INCREF(descr);
  return nb::steal(PyArray_NewFromDescr(&PyArray_Type, descr, static_cast<int>(shape.size()),
                                        shape.data(), nullptr, nullptr, 0, nullptr));
}

}  // namespace distops::python
