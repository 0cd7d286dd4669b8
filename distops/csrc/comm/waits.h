// What a communicator's calls wait for, as distops/waits/ is told it.
#pragma once

#include "comm/python.h"

namespace distops::python {

class Communicator;

// A thread's wait for one request, or for all of several, which then share the number.
struct Waiter {
  unsigned long thread = 0;
  uintptr_t number = 0;

  static Waiter of_this_thread(const void* wait) {
    return {PyThread_get_thread_ident(), reinterpret_cast<uintptr_t>(wait)};
  }
};

// Lists this thread among those that wait for another thread of the process.
class Follower {
 public:
  explicit Follower(std::vector<unsigned long>& followers) : followers_(followers) {
    followers.push_back(PyThread_get_thread_ident());
  }
  ~Follower() {
    const auto own = std::ranges::find(followers_, PyThread_get_thread_ident());
    if (own != followers_.end()) followers_.erase(own);  // a fork forgets them
  }
  Follower(const Follower&) = delete;

 private:
  std::vector<unsigned long>& followers_;
};

// _core.pyi says what these hold.
struct QueueFacts {
  unsigned long runner;
  bool has_queued, runs_users_code;
  std::vector<unsigned long> followers;
  std::vector<std::pair<unsigned long, uintptr_t>> waiters;
};

struct TransferFacts {
  using Message = std::tuple<int, uint64_t, int64_t, std::string>;

  uint64_t posted, looks;
  bool has_work;
  std::vector<unsigned long> calling_back, followers;
  std::vector<std::tuple<std::string, bool, bool, int, int64_t, std::string, unsigned long,
                         uintptr_t, bool, double>>
      pending;
  std::vector<int> gone;
  std::vector<std::pair<int, uint64_t>> sent, finished, arrived;
  std::vector<Message> latest_sent, unexpected;
};

// Shows that this thread has looked, and must go on waiting.
void tick(double waited, double timeout = INFINITY);

void bind_waits(nb::module_& module);

}  // namespace distops::python
