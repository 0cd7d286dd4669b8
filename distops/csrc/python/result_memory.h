#pragma once

#include "python/caller.h"
#include "python/ndarray.h"

namespace distops::python {

// A new array for a collective's result. It is an ordinary one that owns its data, but a large one
// starts on a cache line and may reuse the memory of an earlier result, because the kernel takes
// longer to supply fresh pages than the collective takes to fill them.
// Null, with the Python error set, when there is no memory.
nb::object new_result(PyArray_Descr* descr, Shape shape);

// Makes the array for a small result while the call waits for its peers, since that takes a fifth
// as long as the call. The collective writes to `data` meanwhile.
class LateResult final : public PythonCaller {
 public:
  static constexpr size_t kMostBytes = 2 << 10;

  explicit LateResult(const Plain& like) : like_(like) {}

  char* data() { return data_; }

  void meanwhile() override {
    if (std::exchange(tried_, true)) return;
    array_ = new_array(like_.descr, like_.shape);
    if (!array_.is_valid()) PyErr_Clear();
  }

  // Without the GIL no array can be made, and another thread could reshape the input.
  void before_long_work() override {
    meanwhile();
    PythonCaller::before_long_work();
  }

  nb::object deliver() {
    meanwhile();
    if (!array_.is_valid()) throw std::bad_alloc();
    std::memcpy(PyArray_DATA(reinterpret_cast<PyArrayObject*>(array_.ptr())), data_, like_.bytes);
    return std::move(array_);
  }

 private:
  const Plain& like_;
  nb::object array_;
  bool tried_ = false;
  alignas(64) char data_[kMostBytes];
};

}  // namespace distops::python
