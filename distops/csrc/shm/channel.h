// The lockstep that all shared-memory collectives are made of. In a step each rank fills its next
// slot, posts it and waits until every rank has posted; then it may read all the slots.
#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "shm/lifeline.h"
#include "shm/segment.h"
#include "shm/tuning.h"

namespace distops::shm {

enum class Status {
  Ok,
  Disagreed,    // the signatures differ; every rank knows, and none has written its result
  MetExpress,   // as Disagreed, but some peers will come back by the general route: post again
  Broken,       // see Channel::failure()
  Interrupted,  // the caller asked to stop; the channel is broken
};

// The express route assumes the common case, and its signatures cover every fact of the call.
// When they differ its ranks retry by the general route, where Python finds out why.
enum class Route : uint64_t { General, Express };

class Signature {
 public:
  Signature& add(uint64_t word) {
    const unsigned __int128 product =
        static_cast<unsigned __int128>(hash_ ^ word) * 0x9e3779b97f4a7c15u;
    hash_ = static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
    return *this;
  }
  uint64_t on(Route route) const { return hash_ << 1 | static_cast<uint64_t>(route); }
  static Route route_of(uint64_t signature) { return static_cast<Route>(signature & 1); }

 private:
  uint64_t hash_ = 0x243f6a8885a308d3u;
};

// The signature of a rank that offers its array to its peers, and has staged nothing: see direct.h.
constexpr uint64_t kOffer = 0x13198a2e03707344u;

// The program around a collective. In Python these are the GIL and the signal handlers.
class Caller {
 public:
  virtual void before_long_work() = 0;
  virtual bool wants_to_stop() = 0;
  // A step has been posted. A little work done now hides in the wait for the peers' posts.
  virtual void meanwhile() {}

 protected:
  ~Caller() = default;
};

struct Failure {
  Fault fault;
  int witness;
  double waited;
  std::vector<int> culprits;
};

struct Activity {
  std::string call;  // empty before the first
  double seconds_ago;
};

class Channel {
 public:
  Channel(int fd, int rank, int size, size_t chunk_bytes = best_chunk_bytes());

  int rank() const { return rank_; }
  int size() const { return size_; }
  size_t chunk_bytes() const { return chunk_bytes_; }
  const Segment& segment() const { return segment_; }
  Slot& next() const { return segment_.slot(rank_, step_ + 1); }
  Slot& posted(int rank) const { return segment_.slot(rank, step_); }

  // The tray that this rank of a pair holds. Both swap after the same step, or neither does.
  char* tray() const { return segment_.header().trays[rank_ ^ trays_swapped_]; }
  void swap_trays() { trays_swapped_ = !trays_swapped_; }

  // Whether slots may be written. Every collective asks first.
  bool usable() const { return !inherited_by_fork() && !broken(); }
  bool inherited_by_fork() const { return lifeline_.inherited_by_fork(); }

  // What each rank last did, for the report of a timeout.
  void enter(const CallName& call);
  Activity activity(int rank) const;

  // The first step of a collective, which compares signatures, and the later ones.
  Status agree(const Claim& claim, Caller& caller);
  Status step(Caller& caller);
  // A first step that compares nothing.
  Status offer(const Claim& claim, Caller& caller);

  // Breaks the channel for all members. The first failure is the one that they all see.
  void fail(Fault fault, const std::vector<int>& culprits);
  std::optional<Failure> failure() const;
  Presence presence(int rank) const { return probe(segment_.seat(rank)); }
  void close();

  // These work on a broken channel.
  void answer_roll_call(uint32_t number) { segment_.seat(rank_).roll_call = number; }
  uint32_t roll_call(int rank) const { return segment_.seat(rank).roll_call; }

  double timeout = 600;  // seconds, for each step
  bool crowded = true;   // ranks outnumber cores, so a waiting rank must give up its own

 private:
  bool broken() const { return segment_.header().witness.load(std::memory_order_acquire); }
  bool arrived(int rank) const {
    // Acquire pairs with the release in step(): whoever sees the number sees the slot's bytes.
    return posted(rank).step.load(std::memory_order_acquire) == step_;
  }
  Status disagreement(const Claim& claim, Caller& caller);
  bool all_arrived();
  bool time_to_ask();
  bool stops(Caller& caller);
  Status sleep(Caller& caller);
  std::vector<int> to_blame(const std::vector<int>& late) const;
  void wake(uint64_t step);
  template <class Test>
  std::vector<int> ranks_where(Test test) const;

  const int rank_, size_;
  Segment segment_;
  const size_t chunk_bytes_;
  Lifeline lifeline_;
  std::mutex failing_;  // a collective and a transfer may fail at once
  uint64_t step_ = 0;
  uint64_t first_step_ = 0;  // of the current collective
  bool trays_swapped_ = false;
  double asked_at_ = 0;
  int awaited_ = 0;  // the ranks below this one have posted the current step
};

}  // namespace distops::shm
