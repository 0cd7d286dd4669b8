// The thread that does submitted work when nobody waits for it.
//
// Waking a thread costs more than a small call, and whoever submits one usually soon waits for it
// and does the work. So a helper looks every millisecond, without the GIL, and takes only what has
// lain untouched since its last look. While another thread is long at the work it dozes. With
// nothing to do it parks, and in the end exits.
#pragma once

#include <atomic>
#include <functional>

#include "comm/python.h"

namespace distops::python {

// From here on a submitted call wakes a helper at once, which then adds a tenth to its time.
constexpr size_t kUrgentBytes = 4 << 20;

// All but `run` are called with the GIL.
class Helper : public std::enable_shared_from_this<Helper> {
 public:
  // `work` is called with the GIL, and only while there is work, which keeps its owner alive.
  Helper(const char* name, std::function<void()> work) : name_(name), work_(std::move(work)) {}

  void set_has_work(bool has_work) { has_work_.store(has_work, std::memory_order_relaxed); }
  // Some other thread is at the work, or has just been.
  void set_attended(bool is_attended) {
    const uint64_t visits = attention_.load(std::memory_order_relaxed) / 2 + 1;
    attention_.store(2 * visits + is_attended, std::memory_order_relaxed);
    // No fence: a helper that misses this looks again within a tick.
    if (is_dozing_.load(std::memory_order_relaxed)) wake();
  }
  // There is new work. If it is urgent, the helper takes it at once.
  void alert(bool is_urgent);
  // Ends the threads once they have no work, and returns them.
  nb::list retire();
  // The owner of the work is going.
  void abandon() {
    set_has_work(false);
    retire();
  }

  // The helper is in the user's code, which may wait for the rest of its work. So another takes
  // its place.
  void step_aside(FunctionRef<void()> users_code);
  bool is_this_thread() const { return current_ == this; }
  static bool is_any_this_thread() { return current_; }

  void run();

 private:
  bool await_work();
  void wake();

  static thread_local const Helper* current_;
  const char* const name_;
  const std::function<void()> work_;
  std::vector<nb::object> threads_;
  int available_ = 0;
  std::atomic<bool> has_work_ = false, is_urgent_ = false, is_parked_ = false, is_retired_ = false;
  std::atomic<bool> is_dozing_ = false;
  std::atomic<uint32_t> wakes_ = 0;
  std::atomic<uint64_t> attention_ = 0;  // odd while attended
  std::atomic<uint64_t> attention_seen_ = 1;
};

}  // namespace distops::python
