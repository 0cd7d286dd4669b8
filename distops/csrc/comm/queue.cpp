#include "comm/queue.h"

#include "comm/communicator.h"
#include "comm/interruption.h"
#include "transport/futex.h"

namespace distops::python {

using Phase = Request::Phase;
using Role = Request::Role;

namespace {

void await_earlier_gpu_call(Request& request) {
  try {
    GpuChain::await(request.comm(), std::exchange(request.follows, {}));
  } catch (...) {
    const nb::object error = caught();
    request.comm().attribute(error, nb::getattr(request.function, "__name__", nb::str("submit")));
    raise_again(error);
  }
}

}  // namespace

// The turn, for running one entry.
class Queue::Hold {
 public:
  Hold(Queue& queue, Request& entry)
      : queue_(queue),
        owner_(std::exchange(queue.owner_, PyThread_get_thread_ident())),
        outer(std::exchange(queue.place_, &entry)) {
    entry.phase = Phase::Running;
    queue.show_attendance();
  }
  ~Hold() {
    queue_.owner_ = owner_;
    queue_.place_ = outer;
    queue_.note_change();
  }
  Hold(const Hold&) = delete;

 private:
  Queue& queue_;
  const unsigned long owner_;

 public:
  Request* const outer;
};

void Queue::add(Request& request) {
  if (!helper_) helper_ = std::make_shared<Helper>("distops collectives", [this] { help(); });
  auto place = has_turn() && place_ ? find(place_) : entries_.end();
  if (request.role == Role::Callback && place != entries_.end()) {
    place = std::max(place, find(&Request::of(request.arguments[0])) + 1);  // after its future
  }
  entries_.insert(place, nb::borrow(request.self()));
  helper_->set_has_work(true);
  show_attendance();
}

nb::object Queue::hold(nb::handle body) {
  const Turn turn(*this);
  if (is_held_) complain("interrupted_collective");
  comm_.open();
  join_streams();
  is_held_ = true, in_call_ = false;
  const std::unique_ptr<bool, void (*)(bool*)> lets_go(&is_held_, [](bool* it) { *it = false; });
  return invoke(body);
}

// Returns whether this thread had the turn already.
bool Queue::await_turn() {
  const unsigned long me = PyThread_get_thread_ident();
  const bool is_inner = owner_ == me;
  if (is_inner ? in_call_ : blocked_ != 0) {
    complain(is_inner || blocked_ == me ? "interrupted_collective" : "second_thread");
  }
  if (!is_inner) blocked_ = me;
  try {
    if (!is_inner || place_) run_until([] { return false; }, place_ && is_inner ? place_ : nullptr);
  } catch (...) {
    const nb::object error = caught();
    if (!is_inner) blocked_ = 0;
    comm_.abort();  // the peers count on the call that this thread now leaves out
    raise_again(error);
  }
  return is_inner;
}

void Queue::join_submitted() {
  static Name gpus("_gpus"), join("join_submitted");
  has_unjoined_ = false;
  if (!join(gpus.of(comm_.self())).is(Py_True)) has_unjoined_ = true;
}

void Queue::wait_until(FunctionRef<bool()> is_done, double seconds) {
  if (owner_ == PyThread_get_thread_ident() && in_call_) complain("interrupted_collective");
  run_until(is_done, nullptr, seconds);
}

void Queue::wait_for(Request& request) {
  wait_until([&] { return request.is_done(); }, INFINITY);
  if (request.is_done()) return;
  if (find(&request) == entries_.end()) Counted(comm_.open())->raise_failure();  // forked
  complain("waits_for_itself");
}

void Queue::finish_earlier() {
  const bool is_inner = owner_ == PyThread_get_thread_ident();
  if (is_inner && (in_call_ || !place_)) return;
  run_until([&] { return !is_busy(); }, is_inner ? place_ : nullptr);
  join_streams();
}

bool Queue::finish_all(double seconds) {
  if (owner_ == PyThread_get_thread_ident() && in_call_) return false;
  const bool had_work = has_turn() ? has_queued() : is_busy();
  run_until([&] { return !is_busy(); }, nullptr, seconds);
  return had_work;
}

// Also returns once this thread could have the turn and nothing is queued before `stop`.
void Queue::run_until(FunctionRef<bool()> is_done, const Request* stop, double seconds) {
  const unsigned long me = PyThread_get_thread_ident();
  for (double since = 0; !is_done();) {
    if (owner_ && owner_ != me) {
      if (!since) since = coarse_seconds();
      if (coarse_seconds() > since + seconds) return;
      await_change(since);
      continue;
    }
    Request* const next = first_queued(stop);
    if (!next) return;
    const nb::object held = nb::borrow(next->self());
    if (next->role != Role::Placeholder) {
      run(*next);
      continue;
    }
    const nb::object partner = next->partner, other = Request::of(partner).owner;
    next->is_lent = owner_ == me;
    note_change();
    Communicator::of(other).queue.wait_for(Request::of(partner));
  }
}

void Queue::run(Request& request) {
  const nb::object communicator = request.owner;
  const Hold hold(*this, request);
  if (request.role == Role::Callback) return request.call_back();
  nb::object result, error;
  was_interrupted_ = false;
  const CallSite* const outer_site = std::exchange(CallSite::submitted, &request.site);
  try {
    const GpuChain::Apart chain;
    result = call(request);
  } catch (...) {
    error = caught();
  }
  CallSite::submitted = outer_site;
  has_unjoined_ |= bool(request.background);
  // Ctrl-C is meant for the thread that ran the call, and not only for whoever reads the result.
  const bool is_for_this_thread =
      error && !Helper::is_any_this_thread() && (was_interrupted_ || is_interruption(error));
  const std::vector<nb::object> callbacks = request.finish(std::move(result), error);
  if (is_for_this_thread) {
    request.hand_over_error();
    raise_again(error);
  }
  if (!sleepers_.empty()) note_change();
  for (const nb::object& each : callbacks) {
    Request& callback = Request::of(each);
    // One whose place is behind that of the callback that is waiting runs when the queue gets
    // there.
    if (callback.phase == Phase::Queued && (!hold.outer || find(&callback) < find(hold.outer))) {
      run(callback);
    }
  }
}

nb::object Queue::call(Request& request) {
  static Name run("run");
  const auto call_function = [&] {
    SmallVector<PyObject*, 8> raw;
    nb::object in_background;
    if (request.background) {
      await_earlier_gpu_call(request);
      in_background = run.of(request.background);
      raw.push_back(request.function.ptr());
    }
    for (const nb::object& argument : request.arguments) raw.push_back(argument.ptr());
    const size_t named = request.keywords ? PyTuple_GET_SIZE(request.keywords.ptr()) : 0;
    return checked(vectorcall(in_background ? in_background : request.function, raw.data(),
                              raw.size() - named, request.keywords.ptr()));
  };
  if (!request.partner) return call_function();

  const nb::object held = request.partner;
  Request& placeholder = Request::of(held);
  const nb::object communicator = placeholder.owner;
  Queue& other = placeholder.comm().queue;
  std::optional<Hold> hold;
  const auto give_back = [&](Request* it) {
    it->finish({}, {});
    hold.reset();
    other.note_change();
  };
  const std::unique_ptr<Request, decltype(give_back)> gives_back(&placeholder, give_back);
  other.run_until([&] { return placeholder.is_lent; }, &placeholder);
  hold.emplace(other, placeholder);
  return call_function();
}

void Queue::look_ahead(FunctionRef<bool(const Request&)> visit) {
  if (!place_ || place_->role != Role::Call) return;
  for (auto at = find(place_); at != entries_.end() && ++at != entries_.end();) {
    if (Request::of(*at).phase != Phase::Queued || !visit(Request::of(*at))) return;
  }
}

bool Queue::has_calls() const {
  const Phase latest = has_turn() ? Phase::Queued : Phase::Running;
  return std::ranges::any_of(entries_, [&](nb::handle entry) {
    return Request::of(entry).role != Role::Callback && Request::of(entry).phase <= latest;
  });
}

bool Queue::is_running_submitted_call() const {
  return owner_ == PyThread_get_thread_ident() && place_ && place_->role != Role::Callback;
}

QueueFacts Queue::facts() const {
  QueueFacts facts{owner_, false, false, sleepers_, {}};
  for (const nb::object& held : entries_) {
    const Request& entry = Request::of(held);
    if (entry.is_done()) continue;
    facts.has_queued |= entry.phase == Phase::Queued;
    facts.runs_users_code |= !entry.is_collective;
    for (const Waiter& waiter : entry.waiters) {
      const std::pair own(waiter.thread, waiter.number);
      if (facts.waiters.empty() || facts.waiters.back() != own) facts.waiters.push_back(own);
    }
  }
  return facts;
}

// The first entry before `stop` that has got no further than `latest`. Finished ones are dropped.
Request* Queue::first_unfinished(const Request* stop, Phase latest) {
  for (auto at = entries_.begin(); at != entries_.end();) {
    Request& entry = Request::of(*at);
    if (&entry == stop) break;
    if (entry.phase <= latest) return &entry;
    if (!entry.is_done()) {
      ++at;
      continue;
    }
    {
      const nb::object finished = std::move(*at);
      at == entries_.begin() ? entries_.pop_front() : void(entries_.erase(at));
    }
    at = entries_.begin();  // letting go of it may have run any code
  }
  return nullptr;
}

std::deque<nb::object>::iterator Queue::find(const Request* request) {
  return std::ranges::find(entries_, request->self().ptr(), &nb::object::ptr);
}

void Queue::await_change(double since) {
  const Follower follower(sleepers_);
  {
    const uint32_t seen = changes_;
    PythonCaller caller;
    caller.before_long_work();
    sleep_on(changes_, seen);
  }
  check_signals();
  const std::chrono::duration<double> waited(coarse_seconds() - since);
  if (waited > kTick / 2) tick(waited.count());
}

void Queue::note_change() {
  if (!sleepers_.empty()) ++changes_, wake_all(changes_);
  if (!helper_) return;
  helper_->set_has_work(has_queued());
  show_attendance();
}

void Queue::show_attendance() { helper_->set_attended(owner_ && owner_ != helpers_thread_); }

void Queue::help() {
  const nb::object communicator = nb::borrow(comm_.self());
  const unsigned long me = helpers_thread_ = PyThread_get_thread_ident();
  run_until([&] { return owner_ && owner_ != me; }, nullptr);
  helpers_thread_ = 0;
  note_change();
}

void Queue::forget() {
  for (nb::object& entry : entries_) entry.release();
  entries_.clear();
  if (helper_) new std::shared_ptr(std::move(helper_));
  owner_ = blocked_ = 0;
  sleepers_.clear();
  place_ = nullptr;
  in_call_ = is_held_ = false;
}

}  // namespace distops::python
