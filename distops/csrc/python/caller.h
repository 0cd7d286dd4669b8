#pragma once

#include <unistd.h>

#include "python/bindings.h"
#include "transport/transport.h"

namespace distops::python {

// Python ends a daemon thread that takes the GIL during shutdown by unwinding its stack, which the
// binding library does not survive. Such a thread sleeps here instead, until the process ends.
template <class Call>
void may_take_gil(Call call) {
  // Not a `catch`, which would end the process if another exception were being handled.
  struct Guard {
    bool has_returned = false;
    ~Guard() {
      while (!has_returned) pause();
    }
  } guard;
  call();
  guard.has_returned = true;
}

// Releases the GIL only when a call turns out to be long: taking it back from a busy thread costs
// milliseconds, far more than a small collective.
class PythonCaller final : public Caller {
 public:
  PythonCaller() = default;
  PythonCaller(const PythonCaller&) = delete;
  ~PythonCaller() { hold_gil(); }

  void before_long_work() override {
    if (!released_) released_ = PyEval_SaveThread();
  }

  bool wants_to_stop() override {
    hold_gil();
    bool raised = false;
    may_take_gil([&] { raised = PyErr_CheckSignals() != 0; });
    before_long_work();
    return raised;
  }

  bool keeps_waiting(double waited, double timeout, std::span<const int> late) override;

  void hold_gil() {
    if (released_) take_gil();
  }

  nb::handle transport;  // of a communicator's call, whose timeout Python words

 private:
  void take_gil() {
    may_take_gil([this] { PyEval_RestoreThread(std::exchange(released_, nullptr)); });
  }

  PyThreadState* released_ = nullptr;
};

}  // namespace distops::python
