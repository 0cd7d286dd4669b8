// The core's part of a Communicator, which comm/communicator.py subclasses.
#pragma once

#include "comm/counted.h"
#include "comm/method.h"
#include "comm/queue.h"

namespace distops::python {

class Transfers;

// An open transport. Calls share it, so that it outlasts a close() from another thread.
class Link {
 public:
  Link(Communicator& comm, nb::object python);
  ~Link();

  int owners = 0;
  const nb::object python;
  const std::shared_ptr<Transport> transport;

  Transfers& transfers();
  bool has_transfers() const { return bool(transfers_); }
  void forget_transfers() { static_cast<void>(transfers_.release()); }

  bool takes_threads() const { return !only_thread_; }
  // Raises if the transport is one thread's, and another is calling or would have to.
  void check_thread(bool needs_helper) const {
    if (only_thread_ && (needs_helper || only_thread_ != PyThread_get_thread_ident())) {
      complain("no_threads", needs_helper);
    }
  }
  [[noreturn]] void raise_failure() const;
  // Breaks it for all ranks, since this one leaves a call half-way.
  void abort() const;

 private:
  Communicator& comm_;
  const unsigned long only_thread_;
  std::unique_ptr<Transfers> transfers_;
};

class Communicator {
 public:
  Communicator(nb::handle self, nb::object transport);
  Communicator(const Communicator&) = delete;
  static Communicator& of(nb::handle self) { return *nb::inst_ptr<Communicator>(self); }
  nb::handle self() const { return self_; }

  const int rank, size;
  double timeout = 0;
  Counted<Link> link;  // null once it is closed
  Queue queue{*this};
  Call* call = nullptr;  // the collective that is under way
  uint64_t calls = 0;    // that have begun
  uint64_t plans = 0;    // the persistent collectives that were made
  int restartable = 0;   // persistent requests that exist
  nb::list observers;
  bool is_ending = false;          // the program ends its unfinished calls, so expects their errors
  bool has_bare_futures = false;   // the program never sees one, so they need not be Futures
  bool has_given_failure = false;  // the program has been told that it is broken

  const Counted<Link>& open() const {
    if (!link) complain("closed");
    return link;
  }

  // The one way into a collective: takes the turn, tells the observers and words the errors.
  nb::object run(const Method& method, PyObject* const* arguments, nb::handle first,
                 bool is_composite, FunctionRef<nb::object(Call&)> body);
  nb::object submit(PyObject* const* given, size_t count, PyObject* keywords);
  // Submits a function that only calls `run`, on the host.
  nb::object submit_collective(nb::handle function, void* plan, size_t bytes);

  // Tells the observers of a call, and returns what to call with its error, or None, at its end.
  nb::object observe(const Method& method, nb::handle x);
  // Names the call and the rank in an error.
  void attribute(nb::handle error, nb::handle call);
  void note_given(nb::handle error);
  // Releases the peers, since this rank will not make a call that they count on.
  void abort();
  // What a composite makes its exchanges with.
  nb::object inner_calls();

 private:
  const nb::handle self_;
};

PyObject* call_method(PyObject* self, const Method& method, PyObject* const* given, size_t count,
                      PyObject* keywords);

void bind_inner_calls(nb::module_& module);

}  // namespace distops::python
