// A communicator's unfinished sends and receives. A blocking one is posted, and then waited for.
#pragma once

#include <deque>

#include "comm/transfer.h"

namespace distops::python {

// The GIL guards it. Whoever calls it holds its Link.
class Transfers {
 public:
  Transfers(Communicator& comm, Link& link);
  ~Transfers() { helper_->abandon(); }

  // Gives a new transfer its arguments.
  using Read = FunctionRef<void(Transfer&)>;
  // Returns the request, which is done unless it lingers.
  static nb::object run(Communicator& comm, const Method& method, Read read);
  nb::object submit(const Method& method, Read read);
  // Whether one more send may linger. Past that, a sender waits for its receiver.
  bool takes_lingering() const { return lingering_bytes_ < kMostLingeringBytes; }
  // Submits one of the messages that arrange a GPU's transfer. `array` is its `x` or its `out`.
  nb::object control(bool sends, nb::handle array, int peer, int64_t tag);

  void wait(Request& request) {
    const char own = 0;
    wait(request, Waiter::of_this_thread(&own), true);
  }
  void test();
  void cancel(Request& request);
  void alert(bool is_urgent) { helper_->alert(is_urgent); }

  // Returns whether it had to wait for any.
  bool finish_submitted();
  // Whether a transfer is submitted, or a message is on its way out.
  bool owes_peers() const;
  bool has_pending() const {
    return !pending_.empty() || !callbacks_.empty() || !calling_back_.empty();
  }
  // Whether it waits only for ranks that had left at the last look. Unless this thread `is_alone`,
  // another could send to a receive from any source.
  bool is_hopeless(const Transfer& transfer, bool is_alone) const;
  // Fails what is unfinished, and returns the helper's threads.
  nb::list close();

  // In transfer_facts.cpp.
  TransferFacts facts(bool in_detail);
  std::vector<TransferFacts::Message> unexpected(bool peeks);
  std::vector<TransferFacts::Message> left_unread() const;

 private:
  struct Sent {
    int peer;
    uint64_t number;  // among those to that peer, from 1
    int64_t tag;
    CallSite site;
  };

  static constexpr size_t kMostLingeringBytes = 256 << 20;

  // Unless it `needs_result`, it returns once `holds_up_close` is false.
  void wait(Request& request, Waiter waiter, bool needs_result);
  bool holds_up_close(const Request& request) const;
  nb::object start(const Method& method, Read read, bool is_future);
  nb::object post_own(Read read, bool is_future);
  void linger(Request& request);
  void post(Request& request);
  template <class Use>
  void use_matcher(Use use);
  void collect(Matcher::News& news);
  void settle();
  void call_back(Request& callback);
  void take_step(FunctionRef<void()> step);
  void complete(Request& request);
  void finish(Request& request, nb::object result, nb::object error);
  void turn(uint32_t seen, bool& spins, const Request* awaited);
  void look_if_due();
  void look();
  void fail_all(nb::handle cause = {});
  void help();

  Communicator& comm_;
  Link& link_;
  Matcher matcher_;
  std::list<nb::object> pending_;  // requests, the oldest first
  std::list<nb::object> spare_places_;
  std::deque<nb::object> ready_;  // whose operations have finished
  std::deque<nb::object> callbacks_;
  size_t steps_ = 0;  // so many callbacks, the first, are those of control messages
  // Transfers that have failed, which another thread may still have among its news.
  std::vector<std::unique_ptr<Transfer>> failed_;
  int in_matcher_ = 0, submitted_ = 0;
  size_t lingering_bytes_ = 0;
  std::vector<unsigned long> waiters_, calling_back_, followers_;  // threads
  bool has_stopped_ = false;
  double looked_at_ = 0, called_back_at_ = 0;
  uint64_t posted_ = 0, looks_ = 0, sends_ = 0;
  std::vector<uint64_t> sent_, finished_;  // sends, by peer
  std::array<Sent, 64> latest_sent_{};
  std::vector<int> gone_;  // at the last look, of the ranks that a transfer could wait for
  const std::shared_ptr<Helper> helper_;
};

}  // namespace distops::python
