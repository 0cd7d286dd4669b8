// A call that may finish after its method has returned. comm/future.py makes it a Future.
#pragma once

#include "comm/call_site.h"
#include "comm/gpu_calls.h"
#include "comm/waits.h"
#include "transport/small_vector.h"

namespace distops::python {

class Communicator;
struct Transfer;

// The GIL guards it.
struct Request {
  enum class Phase { Queued, Running, Done };

  // A Future, or a bare request that only the core sees.
  static nb::object make(Communicator& comm, bool is_future);
  static Request& of(nb::handle object);
  nb::handle self() const;
  Communicator& comm() const;
  ~Request();

  // Returns its result or raises its error, once it is done.
  nb::object await_result();
  bool is_done() const { return phase == Phase::Done; }
  // Returns its callbacks, for the caller to run. One of the two may be null.
  std::vector<nb::object> finish(nb::object result, nb::object error);
  void stop_waiting(const Waiter& it) {
    const auto own = std::ranges::find(waiters, it.number, &Waiter::number);
    if (own != waiters.end()) *own = waiters.back(), waiters.pop_back();
  }
  // Gives the program the error, which then no longer counts as unread.
  void hand_over_error();
  // Orders this thread's GPU streams after it, as the program learns that it is done.
  void join_streams(bool gives_result = false) {
    if (background && is_done()) join_background(gives_result);
  }
  // Of a callback's request. What it raises goes to the caller, or in a helper is left unread.
  void call_back();

  Phase phase = Phase::Queued;
  nb::object result, error;
  bool is_future = false, is_cancelled = false;
  bool is_shared = false;  // it has the state that concurrent.futures waits on
  nb::object source, tag;  // of a finished receive
  size_t bytes = 0;
  nb::object background;  // of one that may have work on a GPU

  // These last until it is done.
  nb::object owner;  // the communicator
  std::vector<nb::object> callbacks;
  CallSite site;                   // of the submit
  SmallVector<Waiter, 1> waiters;  // but not those that run its queue, or follow it

  // Of one in a Queue.
  enum class Role { Call, Callback, Placeholder } role = Role::Call;
  nb::object function, keywords;
  SmallVector<nb::object, 3> arguments;  // the last are named by `keywords`
  GpuChain::Entry chained, follows;      // of a GPU collective: itself, and the one before it
  nb::object partner;  // a call that has a place in two queues, and its placeholder in the second
  bool is_collective = false;  // its function runs none of the program's code
  void* plan = nullptr;        // what `function` runs, for the collective before it to look at
  bool is_lent = false;        // a placeholder that the holder of its queue's turn waits for

  std::unique_ptr<Transfer> transfer;

 private:
  void join_background(bool gives_result);
};

bool is_request(nb::handle object);

void bind_request(nb::module_& module);

}  // namespace distops::python
