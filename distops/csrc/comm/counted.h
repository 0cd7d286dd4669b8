#pragma once

#include <utility>

namespace distops::python {

// Shares an object that has a member `owners`. The GIL guards the count: a shared_ptr's atomic one
// would wait for the stores that have just posted a message.
template <class T>
class Counted {
 public:
  Counted(T* object = nullptr) : object_(object) {
    if (object_) ++object_->owners;
  }
  Counted(const Counted& other) : Counted(other.object_) {}
  Counted(Counted&& other) noexcept : object_(std::exchange(other.object_, nullptr)) {}
  Counted& operator=(Counted other) {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Counted() {
    if (object_ && --object_->owners == 0) delete object_;
  }

  T* get() const { return object_; }
  T* operator->() const { return object_; }
  explicit operator bool() const { return object_; }

 private:
  T* object_;
};

}  // namespace distops::python
