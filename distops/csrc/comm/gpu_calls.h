// What orders GPU calls that are not enqueued at once: see transport/gpu/background.py.
#pragma once

#include "comm/python.h"

namespace distops::python {

class Communicator;
struct Request;

// Whether the program has loaded CuPy, or started PyTorch's CUDA side.
bool may_use_gpus();

// Returns the Background of a submitted `method`, or with None of a transfer.
nb::object background_of(const Communicator& comm, nb::handle method,
                         std::span<PyObject* const> arguments, bool is_opaque = false);

// A thread's GPU collectives, on whichever communicators, are launched in the order that it made
// them. So each follows the last that the thread submitted.
class GpuChain {
 public:
  // A submitted GPU collective, until it is done. It holds no reference, so that a thread keeps no
  // result alive.
  using Entry = std::shared_ptr<Request*>;

  // A submitted call or a callback has a chain of its own, whichever thread runs it.
  class Apart {
   public:
    Apart() : outer_(std::move(last_)) {}
    ~Apart() { last_ = std::move(outer_); }
    Apart(const Apart&) = delete;

   private:
    Entry outer_;
  };

  static void append(Request& request);
  // For a blocking collective.
  static void await_last(Communicator& comm, std::span<PyObject* const> arguments) {
    if (unfinished_) [[unlikely]]
      await_last_if_on_gpu(comm, arguments);
  }
  // Runs `earlier`, or waits for it. If that fails, so does `comm`, whose call is then left out.
  static void await(Communicator& comm, const Entry& earlier);
  static void finish(Request& request);

 private:
  static void await_last_if_on_gpu(Communicator& comm, std::span<PyObject* const> arguments);

  static thread_local Entry last_;
  static inline size_t unfinished_ = 0;  // of all threads. The GIL guards it.
};

}  // namespace distops::python
