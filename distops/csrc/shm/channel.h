// The lockstep that all shared-memory collectives are made of. In a step each rank fills its next
// slot, posts it and waits until every rank has posted; then it may read all the slots.
#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "shm/arena.h"
#include "shm/tuning.h"

namespace distops::shm {

struct Failure {
  Fault fault;
  int witness;
  double waited;
  std::vector<int> culprits;
  std::string report;
};

struct Activity {
  std::string call;  // empty before the first
  double seconds_ago;
};

class Channel {
 public:
  // Of all the processes that share the file `fd`, which has Arena::bytes(size).
  static std::unique_ptr<Channel> of_all(int fd, int rank, int size,
                                         size_t chunk_bytes = best_chunk_bytes());
  // Of some of this one's ranks. `key` is equal on them, and used once. These two wait only
  // briefly: `group` is null if the first member has not come, and `absent` gives the others.
  std::unique_ptr<Channel> group(const std::vector<int>& members, uint64_t key,
                                 Caller& caller) const;
  std::vector<int> absent(Caller& caller);
  ~Channel();

  int rank() const { return rank_; }
  int size() const { return size_; }
  bool is_pair() const { return is_pair_; }
  size_t chunk_bytes() const { return chunk_bytes_; }
  const Segment& segment() const { return segment_; }
  Slot next() const { return segment_.slot(rank_, step_ + 1); }
  Slot posted(int rank) const { return segment_.slot(rank, step_); }

  // The buffer that this rank of a pair holds. Both swap after the same step, or neither does.
  char* pair_buffer() const { return segment_.pair_buffer(rank_ ^ buffers_swapped_); }
  void swap_pair_buffers() { buffers_swapped_ = !buffers_swapped_; }

  // Copies from a peer's private memory. Once that has been refused, nobody tries again.
  bool may_read_peers() const { return arena_->may_read(); }
  bool read(int rank, uint64_t address, const Piece& to) const {
    return arena_->read(processes_[rank], address, to);
  }

  // Whether slots may be written. Every collective asks first.
  bool usable() const { return !inherited_by_fork() && !broken(); }
  bool inherited_by_fork() const { return arena_->inherited_by_fork(); }

  // What each rank last did, for the report of a timeout.
  void enter(const CallName& call);
  Activity activity(int rank) const;

  // The first step of a collective, which exchanges headers, and the later ones. A rank that
  // `offers` has staged no data, but says where its peers can read it: see direct.h.
  Status agree(Exchange& exchange, Caller& caller, bool offers = false);
  Status step(Caller& caller);
  // These hold after the first step, until the next.
  bool has_offer() const { return has_offer_; }
  bool offers(int rank) const { return posted(rank).post.step.load(std::memory_order_relaxed) & 1; }
  Headers headers(const Exchange& exchange) const {
    return {reinterpret_cast<char*>(&posted(0).post.header), sizeof(Control), rank_,
            exchange.header};
  }
  // How many steps `rank` has posted. One that is ahead of this rank waits for it.
  uint64_t steps(int rank) const;

  // Breaks the channel for all members. The first failure is the one that they all see.
  void fail(Fault fault, const std::vector<int>& culprits, std::string_view report = {});
  std::optional<Failure> failure() const;
  Presence presence(int rank) const;
  void close();

  // These work on a broken channel.
  void answer_round(uint32_t number) { segment_.control(rank_).round = number; }
  uint32_t round(int rank) const { return segment_.control(rank).round; }

  double timeout = 600;        // seconds, for each step
  bool oversubscribed = true;  // ranks outnumber cores, so a waiting rank must give up its own

 private:
  Channel(std::shared_ptr<Arena> arena, Arena::Mapping mapping, std::vector<int> processes,
          int rank);
  bool broken() const { return segment_.header().witness.load(std::memory_order_acquire); }
  bool arrived(int rank) const {
    // Acquire pairs with the release in post(): whoever sees the number sees the slot's bytes.
    return posted(rank).post.step.load(std::memory_order_acquire) / 2 == step_;
  }
  void post(bool offers);
  Status await(Caller& caller);
  void withdraw_offer();
  bool all_arrived();
  bool time_to_ask();
  Status abandon();
  Status sleep(Caller& caller);
  std::vector<int> to_blame(const std::vector<int>& late) const;
  void wake(uint64_t step);
  template <class Test>
  std::vector<int> ranks_where(Test test) const;

  const int rank_, size_;
  const bool is_pair_;
  const std::shared_ptr<Arena> arena_;
  const Arena::Mapping mapping_;
  const std::vector<int> processes_;  // each rank's, in the arena
  const Segment segment_;
  const size_t chunk_bytes_;
  std::optional<uint64_t> offered_key_;
  std::mutex failing_;  // a collective and a transfer may fail at once
  uint64_t step_ = 0;
  uint64_t first_step_ = 0;  // of the current collective
  bool buffers_swapped_ = false, has_offer_ = false;
  double asked_at_ = 0;
  int awaited_ = 0;  // the ranks below this one have posted the current step
};

}  // namespace distops::shm
