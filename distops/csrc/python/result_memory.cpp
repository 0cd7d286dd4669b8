#include "python/result_memory.h"

#include <cstdint>

namespace distops::python {
namespace {

// For less, changing NumPy's allocator would cost more than it saves.
constexpr size_t kLargeBytes = 64 << 10;
// The most that a process keeps of results that it has freed. docs/collectives.md states both.
constexpr size_t kKeptBytes = 128 << 20, kKeptBlocks = 8;
constexpr size_t kAlignment = 64;

// Stands just before an array's data, inside a block from NumPy's own allocator.
struct Header {
  void* block;
  size_t bytes;

  static Header& of(void* data) { return static_cast<Header*>(data)[-1]; }
};
constexpr size_t kPadding = sizeof(Header) + kAlignment;

const PyDataMemAllocator& numpy_allocator() {
  static const auto* const handler = static_cast<PyDataMem_Handler*>(
      PyCapsule_GetPointer(PyDataMem_DefaultHandler, "mem_handler"));
  return handler->allocator;
}

void give_back(void* data) {
  const Header header = Header::of(data);
  numpy_allocator().free(numpy_allocator().ctx, header.block, header.bytes + kPadding);
}

// The data of freed results, oldest first. The GIL guards it.
class Kept {
 public:
  // The newest of this very size, which is the likeliest to be in a cache.
  void* take(size_t bytes) {
    for (size_t i = count_; i-- > 0;) {
      if (Header::of(data_[i]).bytes == bytes) return remove(i);
    }
    return nullptr;
  }

  void add(void* data) {
    const size_t bytes = Header::of(data).bytes;
    if (bytes > kKeptBytes) return give_back(data);
    while (count_ == kKeptBlocks || bytes_ + bytes > kKeptBytes) give_back(remove(0));
    data_[count_++] = data;
    bytes_ += bytes;
  }

 private:
  void* remove(size_t i) {
    void* const data = data_[i];
    std::copy(data_ + i + 1, data_ + count_--, data_ + i);
    bytes_ -= Header::of(data).bytes;
    return data;
  }

  void* data_[kKeptBlocks];
  size_t count_ = 0, bytes_ = 0;
} kept;

void* allocate(void*, size_t bytes) {
  if (void* const data = kept.take(bytes)) return data;
  void* const block = numpy_allocator().malloc(numpy_allocator().ctx, bytes + kPadding);
  if (!block) return nullptr;
  void* const data =
      reinterpret_cast<void*>((reinterpret_cast<uintptr_t>(block) + kPadding) & -kAlignment);
  Header::of(data) = {block, bytes};
  return data;
}

void* allocate_zeros(void*, size_t count, size_t itemsize) {
  void* const data = allocate(nullptr, count * itemsize);
  return data ? std::memset(data, 0, count * itemsize) : nullptr;
}

void release(void*, void* data, size_t) {
  if (data) kept.add(data);
}

void* resize(void*, void* data, size_t bytes) {
  void* const resized = allocate(nullptr, bytes);
  if (resized && data) {
    std::memcpy(resized, data, std::min(bytes, Header::of(data).bytes));
    give_back(data);
  }
  return resized;
}

PyDataMem_Handler handler = {"distops", 1, {nullptr, allocate, allocate_zeros, resize, release}};

}  // namespace

nb::object new_result(PyArray_Descr* descr, Shape shape) {
  size_t bytes = PyDataType_ELSIZE(descr);
  for (npy_intp length : shape) bytes *= length;
  if (bytes < kLargeBytes) return new_array(descr, shape);

  // An allocator that the program has chosen stays in charge.
  if (!nb::steal(PyDataMem_GetHandler()).is(PyDataMem_DefaultHandler))
    return new_array(descr, shape);
  static PyObject* const capsule = PyCapsule_New(&handler, "mem_handler", nullptr);
  const nb::object usual = nb::steal(PyDataMem_SetHandler(capsule));
  if (!usual.is_valid()) return {};
  nb::object result = new_array(descr, shape);
  const nb::error_scope keeps_error;
  Py_XDECREF(PyDataMem_SetHandler(usual.ptr()));
  return result;
}

}  // namespace distops::python
