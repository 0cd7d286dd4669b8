#include "comm/waits.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <sys/syscall.h>

#include <csignal>
#include <future>

#include "comm/call.h"
#include "comm/p2p.h"

namespace distops::python {
namespace {

struct CommunicatorFacts {
  nb::object transport, call;
  uint64_t calls;
  QueueFacts queue;
  std::optional<TransferFacts> transfers;
};

std::optional<CommunicatorFacts> facts_of(Communicator& comm, bool in_detail) {
  const Counted<Link> link = comm.link;
  if (!link) return std::nullopt;
  CommunicatorFacts facts{link->python, comm.call ? comm.call->name() : nb::none(), comm.calls,
                          comm.queue.facts(), std::nullopt};
  if (link->has_transfers()) facts.transfers = link->transfers().facts(in_detail);
  return facts;
}

// The messages that this rank has not taken, and those of its own that a rank has left behind.
nb::object unreceived(Communicator& comm) {
  static Name poll("poll");
  const Counted<Link> link = comm.open();
  if (!link->transport->may_have_messages() && !link->has_transfers()) return nb::none();
  poll(link->python, nb::tuple());
  Transfers& transfers = link->transfers();
  return nb::make_tuple(transfers.unexpected(true), transfers.left_unread());
}

// Python 3.11 may collect garbage in there under the lock of its threads, and so deadlock.
nb::object current_frames() {
  static Imported frames("sys", "_current_frames");
  const nb::handle function = frames.get();
  const bool was_enabled = PyGC_Disable();
  PyObject* const result = PyObject_CallNoArgs(function.ptr());
  if (was_enabled) PyGC_Enable();
  return checked(result);
}

// A thread of the system's, and not of `threading`, which a program may join or gevent replace. It
// leaves all signals but one to other threads. Returns Python's number for it, and the kernel's.
std::pair<unsigned long, long> start_monitor(nb::object body, int signal) {
  sigset_t most, before;
  sigfillset(&most);
  sigdelset(&most, signal);
  pthread_sigmask(SIG_SETMASK, &most, &before);
  const std::unique_ptr<sigset_t, void (*)(sigset_t*)> restores(
      &before, [](sigset_t* mask) { pthread_sigmask(SIG_SETMASK, mask, nullptr); });
  std::promise<std::pair<unsigned long, long>> promise;
  std::future numbers = promise.get_future();
  std::thread([body = body.release(), interpreter = PyInterpreterState_Get(),
               promise = std::move(promise)]() mutable {
    PyThreadState* const state = PyThreadState_New(interpreter);  // while Python cannot have ended
    promise.set_value({PyThread_get_thread_ident(), syscall(SYS_gettid)});
    may_take_gil([&] {
      PyEval_RestoreThread(state);
      if (!PyObject_CallNoArgs(body.ptr())) PyErr_WriteUnraisable(body.ptr());
      PyThreadState_Clear(state);
      PyThreadState_DeleteCurrent();
    });
  }).detach();
  return numbers.get();
}

}  // namespace

void tick(double waited, double timeout) {
  static Imported tick("distops.waits.watch", "tick");
  tick(waited, timeout);
}

bool PythonCaller::keeps_waiting(double waited, double timeout, std::span<const int> late) {
  static Imported time_out("distops.transport.contract", "time_out_call");
  hold_gil();
  bool has_raised = false;
  try {
    check_signals();
    tick(waited, timeout);
    if (transport && waited >= timeout) time_out(transport, std::vector(late.begin(), late.end()));
  } catch (...) {
    has_raised = true;
    restore(caught());
  }
  before_long_work();
  return !has_raised;
}

void bind_waits(nb::module_& module) {
  nb::class_<QueueFacts>(module, "QueueFacts")
      .def_ro("runner", &QueueFacts::runner)
      .def_ro("has_queued", &QueueFacts::has_queued)
      .def_ro("runs_users_code", &QueueFacts::runs_users_code)
      .def_ro("followers", &QueueFacts::followers)
      .def_ro("waiters", &QueueFacts::waiters);
  nb::class_<TransferFacts>(module, "TransferFacts")
      .def_ro("posted", &TransferFacts::posted)
      .def_ro("looks", &TransferFacts::looks)
      .def_ro("has_work", &TransferFacts::has_work)
      .def_ro("calling_back", &TransferFacts::calling_back)
      .def_ro("followers", &TransferFacts::followers)
      .def_ro("pending", &TransferFacts::pending)
      .def_ro("gone", &TransferFacts::gone)
      .def_ro("sent", &TransferFacts::sent)
      .def_ro("finished", &TransferFacts::finished)
      .def_ro("arrived", &TransferFacts::arrived)
      .def_ro("latest_sent", &TransferFacts::latest_sent)
      .def_ro("unexpected", &TransferFacts::unexpected);
  nb::class_<CommunicatorFacts>(module, "CommunicatorFacts")
      .def_ro("transport", &CommunicatorFacts::transport)
      .def_ro("call", &CommunicatorFacts::call)
      .def_ro("calls", &CommunicatorFacts::calls)
      .def_ro("queue", &CommunicatorFacts::queue)
      .def_ro("transfers", &CommunicatorFacts::transfers);
  module.def("start_monitor", start_monitor);
  module.def("current_frames", current_frames);
  module.def("facts_of", facts_of);
  module.def("unreceived", unreceived);
}

}  // namespace distops::python
