#include "comm/result_memory.h"

#include "comm/python.h"
#include "transport/memory.h"

namespace distops::python {
namespace {

void* allocate(void*, size_t bytes) { return memory::allocate(bytes); }

void* allocate_zeros(void*, size_t count, size_t itemsize) {
  void* const data = memory::allocate(count * itemsize);
  return data ? std::memset(data, 0, count * itemsize) : nullptr;
}

void release(void*, void* data, size_t) {
  if (data) memory::release(data);
}

void* resize(void*, void* data, size_t bytes) {
  void* const resized = memory::allocate(bytes);
  if (resized && data) {
    std::memcpy(resized, data, std::min(bytes, memory::size_of(data)));
    memory::release(data);
  }
  return resized;
}

PyDataMem_Handler handler = {"distops", 1, {nullptr, allocate, allocate_zeros, resize, release}};

}  // namespace

nb::object new_result(PyArray_Descr* descr, Shape shape) {
  size_t bytes = PyDataType_ELSIZE(descr);
  for (npy_intp length : shape) bytes *= length;
  // An allocator that the program has chosen stays in charge.
  if (bytes < memory::kLargeBytes ||
      !nb::steal(PyDataMem_GetHandler()).is(PyDataMem_DefaultHandler)) {
    return checked(new_array(descr, shape).release().ptr());
  }
  static PyObject* const capsule = PyCapsule_New(&handler, "mem_handler", nullptr);
  const nb::object usual = checked(PyDataMem_SetHandler(capsule));
  PyObject* const result = new_array(descr, shape).release().ptr();
  {
    const nb::error_scope keeps_error;
    Py_XDECREF(PyDataMem_SetHandler(usual.ptr()));
  }
  return checked(result);
}

}  // namespace distops::python
