// The order of a communicator's collectives, and whose turn it is to make them.
//
// Submitted calls wait here until some thread runs them, with the ordinary blocking code: one that
// needs a result, one with a later blocking call, or the helper.
//
// A callback has a place here too, from the moment that it is added. It runs when its future is
// done, but any collective that it makes goes in that place. So the order is the same as on a rank
// where the future was done already, and the callback ran at once.
#pragma once

#include <deque>

#include "comm/helper.h"
#include "comm/request.h"

namespace distops::python {

// The GIL guards it.
class Queue {
 public:
  // The turn for a blocking collective, once the earlier calls are done.
  class Turn {
   public:
    explicit Turn(Queue& queue) : queue_(queue), is_inner_(queue.owner_ || queue.blocked_) {
      if (is_inner_ || !queue.entries_.empty()) is_inner_ = queue.await_turn();
      if (!is_inner_) queue.owner_ = queue.blocked_ = PyThread_get_thread_ident();
      queue.in_call_ = true;
    }
    ~Turn() {
      queue_.in_call_ = false;
      if (is_inner_) return;
      queue_.owner_ = queue_.blocked_ = 0;
      if (!queue_.entries_.empty()) queue_.note_change();
    }
    Turn(const Turn&) = delete;

   private:
    Queue& queue_;
    bool is_inner_;  // its thread had the turn already
  };

  explicit Queue(Communicator& comm) : comm_(comm) {}
  ~Queue() {
    if (helper_) helper_->abandon();
  }

  void add(Request& request);
  void alert(bool is_urgent) { helper_->alert(is_urgent); }
  // Makes `body`, with all its collectives, one call in the order.
  nb::object hold(nb::handle body);

  void wait_for(Request& request);
  // Runs entries, or waits for whoever does, but for at most `seconds`.
  void wait_until(FunctionRef<bool()> is_done, double seconds);
  // These return at once to a signal handler that has interrupted a collective.
  void finish_earlier();
  bool finish_all(double seconds = INFINITY);

  // For a blocking call, after which the program may use the results of those submitted before it.
  void join_streams() {
    if (has_unjoined_ && !place_) [[unlikely]]
      join_submitted();
  }

  // Visits the calls that are queued straight after the one being run, until it returns false.
  void look_ahead(FunctionRef<bool(const Request&)> visit);

  bool is_busy() { return first_unfinished(nullptr); }
  // Whether the peers count on a submitted call, other than one that this thread is running.
  bool has_calls() const;
  bool has_queued() { return first_queued(nullptr); }
  bool has_turn() const { return owner_ == PyThread_get_thread_ident() && !in_call_; }
  bool is_running_submitted_call() const;
  QueueFacts facts() const;
  // A signal handler has raised inside the current collective.
  void note_interruption() { was_interrupted_ = true; }

  nb::list retire() { return helper_ ? helper_->retire() : nb::list(); }
  // In a forked child, the calls and the threads are the parent's.
  void forget();

 private:
  class Hold;

  bool await_turn();
  void join_submitted();
  void run_until(FunctionRef<bool()> is_done, const Request* stop, double seconds = INFINITY);
  void run(Request& request);
  nb::object call(Request& request);
  Request* first_unfinished(const Request* stop, Request::Phase latest = Request::Phase::Running);
  Request* first_queued(const Request* stop) {
    return first_unfinished(stop, Request::Phase::Queued);
  }
  std::deque<nb::object>::iterator find(const Request* request);
  void await_change(double since);
  void note_change();
  void show_attendance();
  void help();

  Communicator& comm_;
  std::deque<nb::object> entries_;
  unsigned long owner_ = 0;           // the thread that has the turn
  unsigned long blocked_ = 0;         // the thread that is in a blocking call, or waits to be
  unsigned long helpers_thread_ = 0;  // while it is at work
  Request* place_ = nullptr;          // of the entry that the owner is running
  bool in_call_ = false, is_held_ = false, was_interrupted_ = false;
  bool has_unjoined_ = false;  // GPU work of submitted calls, which their callers' streams ignore
  std::atomic<uint32_t> changes_ = 0;
  std::vector<unsigned long> sleepers_;
  std::shared_ptr<Helper> helper_;
};

}  // namespace distops::python
