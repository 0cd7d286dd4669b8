#include "shm/channel.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <bit>
#include <chrono>
#include <climits>
#include <cstring>

#include "shm/spin.h"

namespace distops::shm {
namespace {

// A transfer that never has to sleep looks for signals this often. Each look takes the GIL.
constexpr double kAskEverySeconds = 0.05;
constexpr uint64_t kStepsPerClockReading = 16;

// Good to a few milliseconds, and a quarter of the cost of the exact clock.
double coarse_seconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec) * 1e-9;
}

size_t first_proposal(std::atomic<size_t>& shared, size_t own) {
  size_t earlier = 0;
  return shared.compare_exchange_strong(earlier, own) ? own : earlier;
}

}  // namespace

Channel::Channel(int fd, int rank, int size, size_t chunk_bytes)
    : rank_(rank),
      size_(size),
      segment_(fd, size),
      chunk_bytes_(first_proposal(segment_.header().chunk_bytes, chunk_bytes)),
      lifeline_(segment_.seat(rank)) {}

using CallWords = std::array<uint64_t, sizeof(CallName) / 8>;

void Channel::enter(const CallName& call) {
  if (!usable()) return;
  Seat& seat = segment_.seat(rank_);
  const auto words = std::bit_cast<CallWords>(call);
  for (size_t i = 0; i < words.size(); ++i) seat.call[i].store(words[i], std::memory_order_relaxed);
  seat.called_at.store(coarse_seconds(), std::memory_order_relaxed);
}

Activity Channel::activity(int rank) const {
  const Seat& seat = segment_.seat(rank);
  CallWords words;
  for (size_t i = 0; i < words.size(); ++i) words[i] = seat.call[i];
  const auto call = std::bit_cast<CallName>(words);
  return {{call.data(), strnlen(call.data(), call.size())}, coarse_seconds() - seat.called_at};
}

Status Channel::offer(const Claim& claim, Caller& caller) {
  first_step_ = step_;
  next().claim = claim;
  return step(caller);
}

Status Channel::agree(const Claim& claim, Caller& caller) {
  if (Status status = offer(claim, caller); status != Status::Ok) return status;
  for (int rank = 0; rank < size_; ++rank) {
    if (rank == rank_) continue;
    if (posted(rank).claim.signature != claim.signature) return disagreement(claim, caller);
  }
  return Status::Ok;
}

Status Channel::disagreement(const Claim& claim, Caller& caller) {
  Status verdict = Status::Disagreed;
  for (int rank = 0; rank < size_; ++rank) {
    const uint64_t theirs = posted(rank).claim.signature;
    if (theirs == kOffer) {
      // That rank takes an empty step and then stages, by when this rank's slot has come round
      // again with all that it held.
      const Status status = step(caller);
      return status == Status::Ok ? agree(claim, caller) : status;
    }
    if (theirs != claim.signature && Signature::route_of(theirs) == Route::Express) {
      verdict = Status::MetExpress;
    }
  }
  return verdict;
}

Status Channel::step(Caller& caller) {
  if (broken()) return Status::Broken;
  if (time_to_ask() && stops(caller)) return Status::Interrupted;
  ++step_;
  awaited_ = 0;
  posted(rank_).step.store(step_, std::memory_order_release);
  caller.meanwhile();
  if (!spin(crowded, caller, [this] { return all_arrived(); })) {
    if (Status status = sleep(caller); status != Status::Ok) return status;
  }
  // Nobody can go on before all have arrived, so only then is there anybody to wake.
  wake(step_);
  return Status::Ok;
}

bool Channel::time_to_ask() {
  const uint64_t steps = step_ - first_step_;
  if (steps == 0 || steps % kStepsPerClockReading != 0) return false;
  const double now = coarse_seconds();
  if (steps == kStepsPerClockReading) asked_at_ = now;
  if (now - asked_at_ < kAskEverySeconds) return false;
  asked_at_ = now;
  return true;
}

bool Channel::stops(Caller& caller) {
  if (!caller.wants_to_stop()) return false;
  fail(Fault::Abandoned, {rank_});
  return true;
}

// A rank does not look at its own post: a peer's read may have taken that line from its cache.
bool Channel::all_arrived() {
  while (awaited_ < size_ && (awaited_ == rank_ || arrived(awaited_))) ++awaited_;
  return awaited_ == size_;
}

Status Channel::sleep(Caller& caller) {
  std::atomic<uint32_t>& sleeping = segment_.header().sleeping[step_ & 1];
  const Clock::time_point start = Clock::now();
  for (;;) {
    // With the fence in wake(): either this rank sees the last post, or its poster sees the flag.
    sleeping.store(1, std::memory_order_relaxed);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (all_arrived()) return Status::Ok;
    if (!broken()) syscall(SYS_futex, &sleeping, FUTEX_WAIT, 1, &kTick, nullptr, 0);
    if (all_arrived()) return Status::Ok;

    if (stops(caller)) return Status::Interrupted;
    const std::vector<int> gone =
        ranks_where([this](int rank) { return presence(rank) >= Presence::Closed; });
    // Looked at after the deaths: a rank may have finished this step and then left.
    const std::vector<int> late = ranks_where([this](int rank) { return !arrived(rank); });
    if (late.empty()) return Status::Ok;
    if (!gone.empty()) fail(Fault::Lost, gone);
    if (std::chrono::duration<double>(Clock::now() - start).count() >= timeout) {
      fail(Fault::Timeout, to_blame(late));
    }
    if (broken()) return Status::Broken;
  }
}

// Rank 0 posts nothing until it has let all the others in, and shows meanwhile that it is at work.
// While it does, those who have not come are to blame; once it stops, they may be waiting for it.
std::vector<int> Channel::to_blame(const std::vector<int>& late) const {
  const std::vector<int> absent =
      ranks_where([this](int rank) { return presence(rank) == Presence::Expected; });
  if (absent.empty()) return late;
  return activity(0).seconds_ago < timeout / 2 ? absent : std::vector{0};
}

void Channel::wake(uint64_t step) {
  std::atomic<uint32_t>& sleeping = segment_.header().sleeping[step & 1];
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (sleeping.load(std::memory_order_relaxed) && sleeping.exchange(0)) {
    syscall(SYS_futex, &sleeping, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }
}

template <class Test>
std::vector<int> Channel::ranks_where(Test test) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < size_; ++rank) {
    if (test(rank)) ranks.push_back(rank);
  }
  return ranks;
}

void Channel::fail(Fault fault, const std::vector<int>& culprits) {
  if (inherited_by_fork()) return;
  const std::lock_guard lock(failing_);
  if (broken()) return;
  // Written to this rank's own seat first, so that dying half-way leaves no torn record.
  Seat& seat = segment_.seat(rank_);
  seat.fault = fault;
  seat.waited = timeout;
  for (int rank : culprits) seat.culprits.set(rank);
  uint32_t nobody = 0;
  segment_.header().witness.compare_exchange_strong(nobody, rank_ + 1);
  wake(0);
  wake(1);
}

std::optional<Failure> Channel::failure() const {
  const int witness = static_cast<int>(segment_.header().witness) - 1;
  if (witness < 0) return std::nullopt;
  const Seat& seat = segment_.seat(witness);
  return Failure{seat.fault, witness, seat.waited,
                 ranks_where([&](int rank) { return seat.culprits[rank]; })};
}

void Channel::close() {
  lifeline_.release();
  wake(0);
  wake(1);
}

}  // namespace distops::shm
