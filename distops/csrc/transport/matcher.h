// Matches receives to messages, above a transport that knows only the order of each pair's.
//
// Receives match in the order they were posted, and each sender's messages in the order they were
// sent. Only peers that a receive waits for are read. A message that comes ahead of the one wanted
// is kept in memory, so that no tag can block another. Any thread that waits moves all transfers.
#pragma once

#include <atomic>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <tuple>
#include <vector>

#include "transport/transport.h"

namespace distops {

constexpr int kAnySource = -1;
constexpr int64_t kAnyTag = INT64_MIN;  // matches no negative tag, so those are the library's own

struct Operation {
  using Key = std::tuple<int, int64_t, uint64_t>;  // peer, tag and order
  using Posted = std::map<Key, Operation*>;
  enum class Kind { Send, Receive, Probe };
  enum class Outcome { Pending, Done, Unfit, NoMemory };

  Kind kind = Kind::Send;
  // A receive's or a probe's may be wildcards, until they become those of its message.
  int peer = 0;
  Envelope envelope;
  Piece data;

  // A receive takes a message of its kind whose description begins with `expected`. Any other that
  // it matches makes it Unfit, and stays. Unless it `fills` its data, it is given a block.
  // One that `takes_any` is never Unfit. It fills the front of its data, if the message fits.
  bool takes_objects = false, takes_any = false, fills = false;
  std::string expected;
  Block block;

  bool is_eager = false;  // a send that goes on from a copy, unless `post` finishes it
  bool in_background = false;
  void* user = nullptr;
  Outcome outcome = Outcome::Pending;
  std::atomic<int> awaited = 0;  // `peer`, for threads outside the matcher to read

 private:
  friend class Matcher;
  uint64_t order_ = 0;
  Operation* next_ = nullptr;  // send to the same peer
  Posted::iterator place_;
};

class Matcher {
 public:
  // A message of Content::Request that has come, and the receive that took it, if any.
  struct Announcement {
    int peer;
    Envelope envelope;
    Block block;
    Operation* taker;
  };
  struct News {
    SmallVector<Operation*, 4> finished;
    std::vector<Announcement> announced;
  };
  struct Unexpected {
    int peer;
    uint64_t number;  // among that peer's, from 1
    int64_t tag;
  };
  // Thrown at a signal handler that interrupts the transport and then makes a transfer.
  struct Reentered {};

  Matcher(Transport& transport, int rank, int size);

  // The operations must stay until they are among the news, are cancelled or the matcher stops.
  // These two move what they can without waiting. Whoever takes news calls `notify` once it has
  // acted on them, since they may be another thread's.
  void post(std::span<Operation* const> operations, News& news, Caller& caller);
  void poll(News& news, Caller& caller);
  // Withdraws a receive or a probe, unless it has been matched.
  bool cancel(Operation& operation, Caller& caller);

  // Moves messages until there is news or `notify` is called, or for about a tick. `seen` is what
  // changes() gave before the caller last looked at its operations.
  void wait(uint32_t seen, bool spins, News& news, Caller& caller);
  uint32_t changes() const { return changes_; }
  void notify();

  // How many of a peer's messages have been read whole. Any thread may ask.
  uint64_t arrived(int rank) const { return peers_[rank].arrived.load(std::memory_order_relaxed); }
  // The first messages that no receive has taken. If it `peeks`, these include the next of each
  // peer that is not being read.
  std::vector<Unexpected> unexpected(size_t most, bool peeks, Caller& caller);

  bool is_held_by_this_thread() const {
    return holder_.load(std::memory_order_relaxed) == std::this_thread::get_id();
  }

  // From now on no operation is touched. Those that had finished are among the news.
  void stop(News& news, Caller& caller);

 private:
  using Key = Operation::Key;
  struct Message {
    int peer;
    Envelope envelope;
    uint64_t order, number;
    Block block;
    bool has_come = false;
  };
  using Messages = std::list<Message>;
  struct Peer {
    Operation *first_send = nullptr, *last_send = nullptr;
    int wanted = 0;  // by posted receives and probes
    bool is_active = false;
    std::atomic<uint64_t> arrived = 0;
    // The message under way, whose envelope has come. If no receive has it, it is `unexpected`.
    bool is_arriving = false;
    Operation* taker = nullptr;
    Messages::iterator unexpected;
    Envelope envelope;
    std::vector<Operation*> unfit;  // receives that finish once it has come, to free its sender

    bool is_read() const { return wanted || taker || !unfit.empty(); }
    void count_arrival() {
      arrived.store(arrived.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    }
  };
  class Lock;

  void start_send(Operation& send, Caller& caller);
  void detach(Operation& send, Caller& caller);
  void start_receive(Operation& receive, Caller& caller);
  bool progress(Caller& caller);
  bool send_to(int rank, Caller& caller);
  bool receive_from(int rank, Caller& caller);
  Operation* find_taker(int rank, const Envelope& envelope, bool has_come = false);
  Operation* first_posted(int rank, int64_t tag) const;
  Messages::iterator first_unexpected(int rank, int64_t tag);
  Messages::iterator keep(int rank, Envelope envelope);
  void forget(Messages::iterator message);
  bool offer(Operation& receive, int rank, const Envelope& envelope, bool has_come);
  void release_unfit(Peer& peer);
  void withdraw(Operation& receive);
  void lack_memory(int rank);
  void deliver(Operation& receive, Caller& caller);
  void finish(Operation& operation, Operation::Outcome outcome);
  void activate(int rank);
  void take(News& news);

  Transport& transport_;
  const int rank_;
  std::mutex mutex_;
  std::atomic<std::thread::id> holder_;
  std::atomic<int> contenders_ = 0;
  std::atomic<uint32_t> changes_ = 0;
  bool stopped_ = false;

  std::vector<Peer> peers_;
  std::vector<int> active_;
  int wanted_from_any_ = 0, wildcards_ = 0;
  size_t rotation_ = 0;
  uint64_t order_ = 0;
  Operation::Posted posted_;
  Operation::Posted::node_type spare_node_;  // spares most receives an allocation
  Messages unexpected_;
  std::map<Key, Messages::iterator> unexpected_by_key_;
  News news_;
};

}  // namespace distops
