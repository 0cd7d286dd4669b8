#include "comm/p2p.h"

#include <set>

#include "comm/blobs.h"
#include "comm/interruption.h"
#include "transport/futex.h"

namespace distops::python {
namespace {

constexpr size_t kSparePlaces = 16;
constexpr double kLookSeconds = 0.01;  // between looks for lost peers and deadlines

Imported our_error("distops.errors", "DistopsError");
Imported has_other_threads("distops.waits.own", "has_other_threads");
Name rendezvous("_rendezvous");

Request& request_of(const Operation& operation) { return *static_cast<Request*>(operation.user); }

nb::handle or_none(nb::handle object) { return object ? object : nb::none(); }

void pause_briefly() {
  {
    PythonCaller caller;
    caller.before_long_work();
    std::this_thread::sleep_for(kTick / 40);
  }
  check_signals();
}

}  // namespace

Transfers::Transfers(Communicator& comm, Link& link)
    : comm_(comm),
      link_(link),
      matcher_(*link.transport, comm.rank, comm.size),
      sent_(comm.size),
      finished_(comm.size),
      helper_(std::make_shared<Helper>("distops transfers", [this] { help(); })) {}

nb::object Transfers::run(Communicator& comm, const Method& method, Read read) {
  const Counted<Link> link = comm.link;
  nb::object held;
  try {
    comm.open()->check_thread(false);
    held = link->transfers().start(method, read, false);
  } catch (...) {
    const nb::object error = caught();
    comm.attribute(error, method.name);
    raise_again(error);
  }
  Transfers& transfers = link->transfers();
  Request& request = Request::of(held);
  try {
    transfers.settle();
    if (!request.is_done() && request.transfer->lingers && link->takes_threads()) {
      transfers.linger(request);
      return held;
    }
    if (!request.is_done() && !request.transfer->waits) {
      if (request.transfer->is_patient) transfers.look_if_due();
      if (!request.is_done()) transfers.cancel(request);
    }
    if (!request.is_done()) transfers.wait(request);
  } catch (...) {
    const nb::object error = caught();
    if (!request.is_done()) {
      link->abort();
      transfers.fail_all();
    }
    raise_again(error);
  }
  request.join_streams(true);
  if (!request.error) return held;
  comm.note_given(request.error);
  raise_again(request.error);
}

void Transfers::linger(Request& request) {
  request.is_future = true;
  request.transfer->x.reset();  // the program may resize it
  if (submitted_++ == 0) helper_->set_has_work(true);
  lingering_bytes_ += sizeof(Transfer) + request.transfer->send.data.bytes;
  alert(false);
}

nb::object Transfers::submit(const Method& method, Read read) {
  nb::object future = start(method, read, true);
  settle();
  Request& request = Request::of(future);
  if (!request.is_done()) request.site = CallSite::here();
  if (request.is_done()) return future;
  const Transfer& transfer = *request.transfer;
  if (!transfer.waits) {
    cancel(request);
  } else {
    alert(std::max(transfer.send.data.bytes, transfer.receive.data.bytes) >= kUrgentBytes ||
          transfer.sent);
  }
  return future;
}

nb::object Transfers::control(bool sends, nb::handle array, int peer, int64_t tag) {
  const auto read = [&](Transfer& transfer) {
    sends ? transfer.prepare_send(comm_, array, peer, tag, {})
          : transfer.prepare_receive(peer, tag, array);
  };
  return post_own(read, true);
}

// For a transfer that is no call of the program's.
nb::object Transfers::post_own(Read read, bool is_future) {
  nb::object held = Request::make(comm_, is_future);
  Request& request = Request::of(held);
  request.transfer = std::make_unique<Transfer>(&link_, nullptr);
  read(*request.transfer);
  post(request);
  if (is_future && !request.is_done() && link_.takes_threads()) {
    alert(false);
  }
  return held;
}

// A bad argument is the request's error.
nb::object Transfers::start(const Method& method, Read read, bool is_future) {
  nb::object held = Request::make(comm_, is_future);
  Request& request = Request::of(held);
  auto transfer = std::make_unique<Transfer>(&link_, &method);
  try {
    if (matcher_.is_held_by_this_thread()) complain("interrupted_transfer");
    read(*transfer);
  } catch (...) {
    const nb::object error = caught();
    if (transfer->end) invoke(transfer->end, error);
    if (is_interruption(error)) raise_again(error);
    comm_.attribute(error, method.name);
    request.finish({}, error);
    return held;
  }
  request.transfer = std::move(transfer);
  post(request);
  return held;
}

void Transfers::post(Request& request) {
  Transfer& transfer = *request.transfer;
  SmallVector<Operation*, 2> operations;
  // The receive goes first, so that a message to this rank itself finds it.
  if (transfer.receives) operations.push_back(&transfer.receive);
  if (transfer.sends) operations.push_back(&transfer.send);
  if (transfer.sends && !transfer.is_patient) transfer.watch(1);
  for (Operation* operation : operations) {
    operation->user = &request, operation->in_background = request.is_future;
  }
  transfer.all = this;
  transfer.is_sending = transfer.sends, transfer.is_receiving = transfer.receives;
  transfer.unfinished = static_cast<int>(operations.size());
  if (spare_places_.empty()) spare_places_.emplace_back();
  transfer.place = spare_places_.begin();
  pending_.splice(pending_.end(), spare_places_, transfer.place);
  *transfer.place = nb::borrow(request.self());
  request.phase = Request::Phase::Running;
  if (request.is_future && submitted_++ == 0) helper_->set_has_work(true);
  const bool is_usable =
      !transfer.method || link_.transport->enter(transfer.method->call_name, false);
  if (has_stopped_ || !is_usable) return fail_all();
  if (operations.empty()) return ready_.push_back(nb::borrow(request.self()));
  ++posted_;
  Sent* const sent = transfer.sends ? &latest_sent_[sends_++ % latest_sent_.size()] : nullptr;
  if (sent) {
    sent->peer = transfer.send.peer, sent->tag = transfer.send.envelope.tag;
    sent->number = ++sent_[sent->peer];
  }
  const nb::object once_posted = std::move(transfer.once_posted);
  use_matcher(
      [&](Matcher::News& news, Caller& caller) { matcher_.post(operations, news, caller); });
  if (sent) sent->site = CallSite::here();  // only now, while the message is on its way
  if (once_posted) take_step([&] { invoke(once_posted); });
}

// Of a GPU's transfer. One that Ctrl-C cuts short is never taken again, and the peer counts on it.
void Transfers::take_step(FunctionRef<void()> step) {
  try {
    step();
  } catch (...) {
    const nb::object error = caught();
    link_.abort();
    raise_again(error);
  }
}

// Whatever goes wrong in there leaves messages half-way, so it ends all transfers.
template <class Use>
void Transfers::use_matcher(Use use) {
  Matcher::News news;
  nb::object error;
  bool has_reentered = false;
  ++in_matcher_;
  try {
    PythonCaller caller;
    use(news, caller);
  } catch (const Matcher::Reentered&) {
    has_reentered = true;
  } catch (...) {
    error = caught();
  }
  --in_matcher_;
  if (has_reentered) complain("interrupted_transfer");
  try {
    collect(news);
  } catch (...) {
    if (!error) error = caught();
  }
  if (in_matcher_ == 0 && !failed_.empty()) std::exchange(failed_, {});
  if (!error) return;
  link_.abort();
  fail_all(is_a(error, our_error.get()) ? error : nb::object());
  if (!is_a(error, our_error.get())) raise_again(error);
}

void Transfers::collect(Matcher::News& news) {
  if (has_stopped_) return;
  for (const Operation* operation : news.finished) {
    Request& request = request_of(*operation);
    const bool is_send = operation->kind == Operation::Kind::Send;
    (is_send ? request.transfer->is_sending : request.transfer->is_receiving) = false;
    if (is_send) ++finished_[operation->peer];
    if (is_send && !request.transfer->sent && !request.transfer->is_patient) {
      request.transfer->watch(-1);
    }
    if (--request.transfer->unfinished == 0) ready_.push_back(nb::borrow(request.self()));
  }
  if (news.announced.empty()) return;
  // Python may let another thread finish a taker, so all that it needs is gathered first.
  nb::list requests;
  for (const Matcher::Announcement& each : news.announced) {
    const Transfer* transfer = each.taker ? request_of(*each.taker).transfer.get() : nullptr;
    const nb::handle out = transfer ? or_none(transfer->out) : nb::handle(Py_Ellipsis);
    for (auto other = pending_.begin(); !transfer && other != pending_.end(); ++other) {
      if (Request::of(*other).transfer->background) transfer = Request::of(*other).transfer.get();
    }
    requests.append(nb::make_tuple(each.peer,
                                   bytes_from({each.block.piece.data, each.block.piece.bytes}), out,
                                   transfer ? or_none(transfer->x) : nb::none(),
                                   transfer ? or_none(transfer->background) : nb::none()));
  }
  static Name answer("answer");
  for (size_t at = 0; at < news.announced.size(); ++at) {
    const nb::tuple facts = nb::borrow<nb::tuple>(requests[at]);
    answer(rendezvous(comm_.self()), layout_in(news.announced[at].envelope), nb::handle(facts[0]),
           nb::handle(facts[1]), nb::handle(facts[2]), nb::handle(facts[3]), nb::handle(facts[4]));
  }
}

// Gives the finished transfers their results, and then runs their callbacks. Those may make
// transfers and wait for any, so no result that is due is kept where they could not reach it.
void Transfers::settle() {
  while (!ready_.empty()) {
    const nb::object held = std::move(ready_.front());
    ready_.pop_front();
    if (!Request::of(held).is_done()) complete(Request::of(held));
  }
  // Inside a callback the rest wait for it, or each would run inside the one before. But it may be
  // waiting for a GPU's transfer, whose steps themselves wait for nothing.
  while (!callbacks_.empty() &&
         (steps_ || !std::ranges::count(calling_back_, PyThread_get_thread_ident()))) {
    const nb::object held = std::move(callbacks_.front());
    callbacks_.pop_front();
    const auto run = [&] { call_back(Request::of(held)); };
    steps_ ? (--steps_, take_step(run)) : run();
  }
  helper_->set_has_work(submitted_ || !callbacks_.empty());
}

// This thread moves no message meanwhile, so a helper must.
void Transfers::call_back(Request& callback) {
  const unsigned long me = PyThread_get_thread_ident();
  const size_t waits = std::erase(waiters_, me);
  const auto come_back = [&](Transfers*) {
    calling_back_.erase(std::ranges::find(calling_back_, me));
    waiters_.insert(waiters_.end(), waits, me);
    helper_->set_attended(!waiters_.empty());
  };
  const bool is_aside = std::ranges::count(calling_back_, me);  // for an outer callback
  calling_back_.push_back(me);
  called_back_at_ = coarse_seconds();
  const std::unique_ptr<Transfers, decltype(come_back)> comes_back(this, come_back);
  helper_->set_attended(!waiters_.empty());
  helper_->set_has_work(submitted_);
  const auto run = [&] { callback.call_back(); };
  if (helper_->is_this_thread() && !is_aside) return helper_->step_aside(run);
  if (submitted_ && link_.takes_threads()) alert(false);
  run();
}

void Transfers::complete(Request& request) {
  // Making the result may run Python, and so let another thread fail all that is pending.
  Transfer& transfer = *request.transfer;
  ++in_matcher_;
  nb::object result, error;
  try {
    if (const int64_t tag = transfer.receipt_due(); tag && !has_stopped_) {
      const auto read = [&](Transfer& receipt) {
        receipt.outgoing.next();
        receipt.send_elements(transfer.receive.peer, tag, 0, Transfer::Mode::Standard);
      };
      post_own(read, true);
    }
    result = transfer.result(request);
  } catch (...) {
    error = caught();
  }
  const bool needs_gpu = transfer.needs_gpu() && !request.is_done();
  nb::object outcome;
  if (needs_gpu) {
    static Name finish_on_gpu("finish");
    const bool is_request = !error && transfer.receives &&
                            transfer.receive.envelope.content == Envelope::Content::Request;
    try {
      transfer.need_background(comm_);  // the message may be what has loaded CuPy
      request.background = transfer.background;
      outcome = finish_on_gpu(
          rendezvous(comm_.self()), or_none(transfer.sent),
          is_request ? nb::object(nb::make_tuple(transfer.receive.peer, result)) : nb::none(),
          or_none(result), or_none(error), or_none(transfer.out), or_none(transfer.x),
          transfer.background);
    } catch (...) {
      error = caught();
    }
  }
  --in_matcher_;
  if (!outcome) {
    finish(request, result, error);
    if (in_matcher_ == 0 && !failed_.empty()) std::exchange(failed_, {});
    if (error && is_interruption(error) && request.is_future) raise_again(error);
    return;
  }
  static Name add_done_callback("add_done_callback"), exception("exception"), result_of("result");
  add_done_callback(outcome, nb::cpp_function([held = nb::borrow(request.self()),
                                               link = Counted(&link_)](nb::handle done) {
                      const nb::object raised = exception(done);
                      const bool has_failed = !raised.is_none();
                      link->transfers().finish(Request::of(held),
                                               has_failed ? nb::object() : result_of(done),
                                               has_failed ? raised : nb::object());
                    }));
}

void Transfers::finish(Request& request, nb::object result, nb::object error) {
  if (request.phase != Request::Phase::Running || request.transfer->is_finishing) return;
  const nb::object held = nb::borrow(request.self()), communicator = request.owner;
  const Counted<Link> link = request.transfer->link;
  Transfer& transfer = *request.transfer;
  transfer.is_finishing = true;
  transfer.place->reset();
  spare_places_.splice(spare_places_.begin(), pending_, transfer.place);
  if (spare_places_.size() > kSparePlaces) spare_places_.pop_back();
  submitted_ -= request.is_future;
  if (transfer.lingers && request.is_future) {
    lingering_bytes_ -= sizeof(Transfer) + transfer.send.data.bytes;
  }
  nb::object raised;
  try {
    if (error && transfer.method) comm_.attribute(error, transfer.method->name);
    if (transfer.end) invoke(transfer.end, or_none(error));
  } catch (...) {
    raised = caught();
  }
  // A control message's error is that of the transfer that it serves.
  const bool is_control = !transfer.method;
  if (is_control) request.is_future = false;
  if (in_matcher_ && (error || transfer.is_being_cancelled))
    failed_.push_back(std::move(request.transfer));
  for (nb::object& callback : request.finish(std::move(result), std::move(error))) {
    callbacks_.insert(is_control ? callbacks_.begin() + steps_++ : callbacks_.end(),
                      std::move(callback));
  }
  if (!callbacks_.empty()) helper_->set_has_work(true);
  if (in_matcher_) matcher_.notify();
  if (raised) raise_again(raised);
}

void Transfers::wait(Request& request, Waiter waiter, bool needs_result) {
  const nb::object communicator = request.owner;
  request.transfer->watch(1);
  request.transfer->blocked += needs_result;
  request.waiters.push_back(waiter);
  const unsigned long me = waiter.thread;
  waiters_.push_back(me);
  helper_->set_attended(true);
  const auto leave = [&](Request* it) {
    if (it->transfer) it->transfer->watch(-1), it->transfer->blocked -= needs_result;
    it->stop_waiting(waiter);
    waiters_.erase(std::ranges::find(waiters_, me));
    helper_->set_attended(!waiters_.empty());
  };
  const std::unique_ptr<Request, decltype(leave)> leaves(&request, leave);
  for (bool spins = true;;) {
    const uint32_t seen = matcher_.changes();
    settle();
    if (needs_result ? request.is_done() : !holds_up_close(request)) return;
    turn(seen, spins, &request);
  }
}

// Moves messages until something happens, or for about a tick.
void Transfers::turn(uint32_t seen, bool& spins, const Request* awaited) {
  if (has_stopped_) return pause_briefly();  // another thread is failing them
  use_matcher(
      [&](Matcher::News& news, Caller& caller) { matcher_.wait(seen, spins, news, caller); });
  spins = matcher_.changes() != seen;
  const double now = coarse_seconds();
  if (spins && now < looked_at_ + kLookSeconds) return;
  looked_at_ = now;
  settle();
  check_signals();
  ++looks_;
  if (!awaited) {
    tick(0);
  } else if (awaited->transfer) {
    const Transfer& transfer = *awaited->transfer;
    const bool has_deadline = transfer.is_sending || transfer.has_deadline(transfer.receive);
    tick(now - transfer.since, has_deadline ? comm_.timeout : INFINITY);
  }
  if (!pending_.empty()) use_matcher([&](Matcher::News&, Caller&) { look(); });
}

void Transfers::look_if_due() {
  if (coarse_seconds() < looked_at_ + kLookSeconds) return;
  looked_at_ = coarse_seconds();
  use_matcher([&](Matcher::News&, Caller&) { look(); });
  settle();
}

// Raises if the transport is broken, after breaking it for a lost peer or a deadline.
void Transfers::look() {
  static Name poll("poll");
  static Imported blame("distops.transport.contract", "blame");
  static Imported time_out("distops.transport.contract", "time_out_transfer");
  struct Awaited {
    std::set<int> needed, wished;  // a rank that is only wished for may close
    bool needs_any = false, wishes_any = false, is_late = false;
  };
  bool may_send_to_itself = false;
  const auto find_awaited = [&] {
    Awaited awaited;
    const double now = coarse_seconds();
    for (const nb::object& held : pending_) {
      const Transfer& transfer = *Request::of(held).transfer;
      transfer.for_each_awaited([&](const Operation& operation, bool is_on_gpu) {
        // Another thread may have finished it, and be waiting for the GIL to say so.
        if (!is_on_gpu && operation.outcome != Operation::Outcome::Pending) return;
        const int peer = operation.awaited;
        const bool is_a_wish = transfer.is_patient && !transfer.blocked;
        if (peer != kAnySource) {
          if (!is_on_gpu) (is_a_wish ? awaited.wished : awaited.needed).insert(peer);
        } else if (is_a_wish || transfer.watchers) {
          awaited.wishes_any = true;
          awaited.needs_any |= !is_a_wish && !(transfer.is_patient && may_send_to_itself);
        }
        awaited.is_late |=
            transfer.has_deadline(operation) && now >= transfer.since + comm_.timeout;
      });
    }
    return awaited;
  };
  const auto listed = [](const std::set<int>& ranks) {
    return std::vector(ranks.begin(), ranks.end());
  };

  Awaited awaited = find_awaited();
  std::set<int> asked = awaited.needed;
  asked.merge(awaited.wished);
  for (int rank = 0; awaited.wishes_any && rank < comm_.size; ++rank) asked.insert(rank);
  asked.erase(comm_.rank);
  const nb::object gone = poll(link_.python, listed(asked));
  if (nb::len(gone)) {
    // A peer may have finished its part and then left.
    const uint32_t seen = matcher_.changes();
    use_matcher([&](Matcher::News& news, Caller& caller) { matcher_.poll(news, caller); });
    may_send_to_itself = has_other_threads().is(Py_True);
    if (matcher_.changes() != seen) return;
    awaited = find_awaited();
    gone_ = nb::cast<std::vector<int>>(nb::list(gone));
    // A receive from any source passes over ranks that have closed, as long as one is left.
    static Imported presence("distops._core", "Presence");
    const bool all_are_gone = nb::len(gone) == size_t(comm_.size - 1);
    for (const auto [key, how] : nb::borrow<nb::dict>(gone)) {
      const int rank = nb::cast<int>(key);
      const bool is_lost = !how.is(presence.get().attr("CLOSED"));
      if (is_lost ? awaited.wishes_any || awaited.wished.contains(rank)
                  : awaited.needs_any && all_are_gone) {
        awaited.needed.insert(rank);
      }
    }
    blame(link_.python, gone, listed(awaited.needed));
  }
  if (awaited.is_late) time_out(link_.python);
}

void Transfers::test() {
  if (!has_stopped_) {
    use_matcher([&](Matcher::News& news, Caller& caller) { matcher_.poll(news, caller); });
  }
  settle();
}

void Transfers::cancel(Request& request) {
  Transfer& transfer = *request.transfer;
  if (transfer.sends || !transfer.receives || transfer.is_finishing) return;
  const bool is_a_look = !transfer.waits;
  bool is_withdrawn = false;
  transfer.is_being_cancelled = true;
  use_matcher([&](Matcher::News&, Caller& caller) {
    is_withdrawn = matcher_.cancel(transfer.receive, caller);
  });
  if (is_withdrawn && !request.is_done()) {
    request.is_cancelled = !is_a_look;
    finish(request, nb::none(), {});
  }
  settle();
}

// Each gets an error of its own, which names its call.
void Transfers::fail_all(nb::handle cause) {
  static Imported failure_of("distops.comm.messages", "failure_of");
  if (!has_stopped_) {
    Matcher::News news;
    ++in_matcher_;
    {
      PythonCaller caller;
      matcher_.stop(news, caller);
    }
    --in_matcher_;
    news.announced.clear();
    collect(news);
    has_stopped_ = true;
  }
  for (const nb::object& held : std::exchange(ready_, {})) {
    Request& request = Request::of(held);
    if (!request.is_done() && !request.transfer->needs_gpu()) complete(request);
  }
  while (!pending_.empty()) {
    const nb::object held = pending_.front();
    finish(Request::of(held), {}, failure_of(link_.python, or_none(cause)));
  }
}

bool Transfers::finish_submitted() {
  if (matcher_.is_held_by_this_thread()) return false;
  std::vector<nb::object> submitted;
  for (const nb::object& held : pending_) {
    if (holds_up_close(Request::of(held))) submitted.push_back(held);
  }
  const Waiter waiter = Waiter::of_this_thread(&submitted);
  const auto leave = [&](std::vector<nb::object>* all) {
    for (const nb::object& held : *all) Request::of(held).stop_waiting(waiter);
  };
  const std::unique_ptr<std::vector<nb::object>, decltype(leave)> leaves(&submitted, leave);
  for (const nb::object& held : submitted) {
    if (!Request::of(held).transfer->is_patient) Request::of(held).transfer->watch(1);
    Request::of(held).waiters.push_back(waiter);
  }
  nb::object listener;  // two ranks may each have left a long message for the other
  for (const nb::object& held : submitted) {
    const Request& request = Request::of(held);
    if (!listener && holds_up_close(request) && request.transfer->is_patient) {
      const auto read = [](Transfer& transfer) {
        transfer.receive_elements(Operation::Kind::Probe, kAnySource, kUnusedTag, 0);
      };
      listener = post_own(read, false);
    }
    if (holds_up_close(request)) wait(Request::of(held), waiter, false);
  }
  if (listener && !Request::of(listener).is_done()) cancel(Request::of(listener));
  // Another thread's callback is part of the work, unless this is one itself.
  if (std::ranges::count(calling_back_, PyThread_get_thread_ident())) return !submitted.empty();
  const bool had_callbacks = !callbacks_.empty();
  settle();
  if (calling_back_.empty()) return !submitted.empty() || had_callbacks;
  const Follower follower(followers_);
  pause_briefly();
  tick(coarse_seconds() - called_back_at_);
  return true;
}

bool Transfers::holds_up_close(const Request& request) const {
  if (request.is_done() || !request.is_future) return false;
  const Transfer& transfer = *request.transfer;
  return !transfer.is_patient ||
         (transfer.is_sending && !std::ranges::count(gone_, transfer.send.peer));
}

bool Transfers::is_hopeless(const Transfer& transfer, bool is_alone) const {
  bool is_hopeless = !gone_.empty();
  transfer.for_each_awaited([&](const Operation& operation, bool) {
    const int peer = operation.awaited;
    is_hopeless &= peer == kAnySource ? std::ssize(gone_) == comm_.size - 1 && is_alone
                                      : std::ranges::count(gone_, peer);
  });
  return is_hopeless;
}

bool Transfers::owes_peers() const {
  return std::ranges::any_of(pending_, [](nb::handle held) {
    const Request& request = Request::of(held);
    return !request.transfer->is_patient && (request.is_future || request.transfer->sends);
  });
}

nb::list Transfers::close() {
  fail_all();
  settle();
  return helper_->retire();
}

void Transfers::help() {
  const nb::object communicator = nb::borrow(comm_.self());
  const Counted<Link> link = &link_;
  try {
    // It stays until a thread of the program comes to wait.
    settle();
    for (bool spins = false; waiters_.empty();) {
      const uint32_t seen = matcher_.changes();
      settle();
      if (!submitted_ || !waiters_.empty()) break;
      turn(seen, spins, nullptr);
    }
  } catch (nb::python_error& error) {
    error.discard_as_unraisable("distops' helper thread");  // the transfers have their own errors
  }
}

}  // namespace distops::python
