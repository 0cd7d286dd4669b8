#include "comm/gpu_calls.h"

#include "comm/communicator.h"

namespace distops::python {
namespace {

nb::list listed(std::span<PyObject* const> arguments) {
  nb::list all;
  for (PyObject* argument : arguments) {
    if (argument) all.append(nb::handle(argument));
  }
  return all;
}

}  // namespace

bool may_use_gpus() {
  static Name cupy("cupy"), torch("torch"), cuda("cuda"), is_initialized("is_initialized");
  if (loaded_module(cupy)) return true;
  const nb::handle module = loaded_module(torch);
  return module && is_initialized(cuda.of(module)).is(Py_True);
}

nb::object background_of(const Communicator& comm, nb::handle method,
                         std::span<PyObject* const> arguments, bool is_opaque) {
  static Name gpus("_gpus"), background("background");
  return background(gpus.of(comm.self()), method, listed(arguments), is_opaque);
}

thread_local GpuChain::Entry GpuChain::last_;

void GpuChain::append(Request& request) {
  request.chained = std::make_shared<Request*>(&request);
  request.follows = std::exchange(last_, request.chained);
  ++unfinished_;
}

void GpuChain::finish(Request& request) {
  *std::exchange(request.chained, {}) = nullptr;
  --unfinished_;
}

void GpuChain::await_last_if_on_gpu(Communicator& comm, std::span<PyObject* const> arguments) {
  static Imported has_gpu_arrays("distops.comm.gpus", "has_gpu_arrays");
  const Entry last = last_;
  // The communicator's own turn comes after its submitted calls in any case.
  if (!last || !*last || &(*last)->comm() == &comm) return;
  if (has_gpu_arrays(listed(arguments)).is(Py_True)) await(comm, last);
}

void GpuChain::await(Communicator& comm, const Entry& earlier) {
  if (!earlier || !*earlier) return;
  Request& request = **earlier;
  const nb::object held[] = {nb::borrow(request.self()), request.owner};
  const auto is_over = [&] { return request.is_done() || comm.is_ending; };
  try {
    request.comm().queue.wait_until(is_over, comm.timeout);
    if (!is_over()) complain("earlier_gpu_call", comm.timeout);
  } catch (...) {
    const nb::object error = caught();
    comm.abort();
    raise_again(error);
  }
}

}  // namespace distops::python
