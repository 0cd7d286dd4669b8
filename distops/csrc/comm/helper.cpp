#include "comm/helper.h"

#include "comm/interruption.h"
#include "transport/futex.h"

namespace distops::python {
namespace {

constexpr std::chrono::milliseconds kLookEvery{1};
constexpr int kLooksBeforeParking = 20;
constexpr size_t kMostRemembered = 4;  // of the threads, for close() to wait for
// A second stays, or a run of callbacks would start a thread for each.
constexpr int kMostAvailable = 2;
constexpr std::chrono::seconds kLinger{1};  // starting a thread costs a hundred small collectives

}  // namespace

thread_local const Helper* Helper::current_ = nullptr;

void Helper::alert(bool is_urgent) {
  static Imported start("distops.comm.future", "start_helper");
  if (is_urgent && is_urgent_.exchange(true) && available_) return;
  if (available_) {
    // With the store in await_work(): either it sees the work, or this sees that it has parked.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (is_urgent || is_parked_.load(std::memory_order_relaxed)) wake();
    return;
  }
  // It counts from now. A signal handler may raise in `start` before or after the thread begins.
  enum class Start { Awaited, GivenUp, Begun };
  const auto state = std::make_shared<Start>(Start::Awaited);
  const auto give_up = [this](Start* it) {
    if (*it == Start::Awaited) *it = Start::GivenUp, --available_;
  };
  ++available_;
  std::unique_ptr<Start, decltype(give_up)> gives_up(state.get(), give_up);
  const nb::object body = nb::cpp_function([self = shared_from_this(), state] {
    self->available_ += *state == Start::GivenUp;
    *state = Start::Begun;
    self->run();
  });
  nb::object thread;
  try {
    thread = start(name_, body);
  } catch (nb::python_error& error) {
    if (!error.matches(PyExc_RuntimeError) || is_interruption(error.value())) throw;
    return;  // Python is exiting, or the system has no more threads: whoever waits does the work
  }
  static_cast<void>(gives_up.release());
  threads_.insert(threads_.begin(), thread);
  if (threads_.size() > kMostRemembered) threads_.pop_back();
}

void Helper::wake() {
  is_parked_ = is_dozing_ = false;
  ++wakes_;
  wake_all(wakes_);
}

nb::list Helper::retire() {
  is_retired_ = true;
  if (available_) wake();
  nb::list threads;
  for (const nb::object& thread : std::exchange(threads_, {})) threads.append(thread);
  return threads;
}

void Helper::step_aside(FunctionRef<void()> users_code) {
  --available_;
  const std::unique_ptr<int, void (*)(int*)> comes_back(&available_, [](int* count) { ++*count; });
  if (has_work_) alert(false);
  users_code();
}

void Helper::run() {
  current_ = this;
  const std::unique_ptr<int, void (*)(int*)> leaves(&available_, [](int* count) { --*count; });
  for (bool goes_on = true; goes_on && available_ <= kMostAvailable;) {
    goes_on = await_work();
    // New work may have come before this thread had the GIL back.
    if (has_work_) goes_on = true, work_();
  }
}

// Returns false when it is time to exit.
bool Helper::await_work() {
  PythonCaller caller;
  for (int idle_looks = 0;;) {
    const uint32_t wakes = wakes_;
    const uint64_t attention = attention_.load(std::memory_order_relaxed);
    const bool is_urgent = is_urgent_.exchange(false);
    if (has_work_.load(std::memory_order_relaxed)) {
      const bool is_untouched = attention_seen_.exchange(attention) == attention;
      if (attention % 2 == 0 && (is_untouched || is_urgent)) return true;
      if (!is_untouched) idle_looks = 0;
    } else {
      if (is_retired_) return false;
      // A stream of calls that their callers finish themselves is no reason to park.
      if (attention_seen_.exchange(attention | 1) != (attention | 1)) idle_looks = 0;
    }
    caller.before_long_work();
    if (++idle_looks <= kLooksBeforeParking) {
      sleep_on(wakes_, wakes, kLookEvery);
      continue;
    }
    if (attention % 2 && has_work_) {
      is_dozing_ = true;
      if (attention_ == attention) sleep_on(wakes_, wakes, kTick);
      is_dozing_ = false;
      continue;
    }
    is_parked_ = true;
    if (!has_work_ && !is_retired_) sleep_on(wakes_, wakes, kLinger);
    if (is_parked_.exchange(false) && !has_work_) return false;
    idle_looks = 0;
  }
}

}  // namespace distops::python
