#include "shm/channel.h"

#include <bit>
#include <cstring>
#include <numeric>

#include "shm/spin.h"

namespace distops::shm {
namespace {

// A transfer that never has to sleep looks for signals this often. Each look takes the GIL.
constexpr double kAskEverySeconds = 0.05;
constexpr uint64_t kStepsPerClockReading = 16;

}  // namespace

std::unique_ptr<Channel> Channel::of_all(int fd, int rank, int size, size_t chunk_bytes) {
  const auto arena = std::make_shared<Arena>(fd, rank, size, chunk_bytes);
  std::vector<int> processes(size);
  std::iota(processes.begin(), processes.end(), 0);
  return std::unique_ptr<Channel>(new Channel(arena, arena->first_segment(), processes, rank));
}

std::unique_ptr<Channel> Channel::group(const std::vector<int>& members, uint64_t key,
                                        Caller& caller) const {
  std::vector<int> processes;
  for (int member : members) processes.push_back(processes_.at(member));
  const int rank = static_cast<int>(std::ranges::find(members, rank_) - members.begin());
  const int size = static_cast<int>(members.size());
  std::optional<Arena::Mapping> mapping;
  spin(oversubscribed, caller, [&] {
    mapping = rank ? arena_->find(processes[0], key, size) : arena_->offer(key, size);
    return mapping.has_value();
  });
  if (!mapping) return nullptr;
  std::unique_ptr<Channel> group(new Channel(arena_, *mapping, processes, rank));
  group->offered_key_ = rank ? std::nullopt : std::optional(key);
  group->timeout = timeout, group->oversubscribed = oversubscribed;
  return group;
}

std::vector<int> Channel::absent(Caller& caller) {
  const auto is_absent = [this](int rank) {
    return segment_.control(rank).presence == Presence::Expected;
  };
  int rank = 0;
  const bool are_all_here = spin(oversubscribed, caller, [&] {
    while (rank < size_ && !is_absent(rank)) ++rank;
    return rank == size_;
  });
  std::vector<int> ranks = are_all_here ? std::vector<int>() : ranks_where(is_absent);
  if (ranks.empty()) withdraw_offer();
  return ranks;
}

void Channel::withdraw_offer() {
  if (offered_key_) arena_->withdraw(*std::exchange(offered_key_, std::nullopt));
}

Channel::Channel(std::shared_ptr<Arena> arena, Arena::Mapping mapping, std::vector<int> processes,
                 int rank)
    : rank_(rank),
      size_(mapping.size),
      is_pair_(size_ == 2 && uses_pair_algorithms),
      arena_(std::move(arena)),
      mapping_(std::move(mapping)),
      processes_(std::move(processes)),
      segment_(mapping_.base.get(), size_),
      chunk_bytes_(arena_->chunk_bytes()) {
  segment_.control(rank).presence = Presence::Attached;
}

Channel::~Channel() {
  close();
  arena_->release(mapping_);
}

Presence Channel::presence(int rank) const {
  // In this order, since a rank may close and then die.
  const Presence process = arena_->presence(processes_[rank]);
  const Presence member = segment_.control(rank).presence;
  return process == Presence::Dead && member != Presence::Closed ? process : member;
}

uint64_t Channel::steps(int rank) const {
  const Post* const posts = segment_.control(rank).posts;
  return std::max(posts[0].step.load(), posts[1].step.load()) / 2;
}

using CallWords = std::array<uint64_t, sizeof(CallName) / 8>;

void Channel::enter(const CallName& call) {
  if (!usable()) return;
  Control& control = segment_.control(rank_);
  const auto words = std::bit_cast<CallWords>(call);
  for (size_t i = 0; i < words.size(); ++i)
    control.call[i].store(words[i], std::memory_order_relaxed);
  control.called_at.store(coarse_seconds(), std::memory_order_relaxed);
}

Activity Channel::activity(int rank) const {
  const Control& control = segment_.control(rank);
  CallWords words;
  for (size_t i = 0; i < words.size(); ++i) words[i] = control.call[i];
  const auto call = std::bit_cast<CallName>(words);
  return {{call.data(), strnlen(call.data(), call.size())}, coarse_seconds() - control.called_at};
}

Status Channel::agree(Exchange& exchange, Caller& caller, bool offers) {
  if (broken()) return Status::Broken;
  first_step_ = step_;
  next().post.header = exchange.header;
  has_offer_ = offers;
  post(offers);
  if (exchange.meanwhile) std::exchange(exchange.meanwhile, {})();
  if (Status status = await(caller); status != Status::Ok) return status;
  for (int rank = 0; rank < size_; ++rank) has_offer_ |= rank != rank_ && this->offers(rank);
  return exchange.verdict(headers(exchange), size_);
}

Status Channel::step(Caller& caller) {
  if (broken()) return Status::Broken;
  if (time_to_ask() && caller.wants_to_stop()) return abandon();
  post(false);
  return await(caller);
}

void Channel::post(bool offers) {
  ++step_;
  awaited_ = 0;
  posted(rank_).post.step.store(2 * step_ + offers, std::memory_order_release);
}

Status Channel::await(Caller& caller) {
  const auto yields_after = step_ > first_step_ + 1 ? kYieldInMidCallAfter : kYieldAfter;
  if (!spin(oversubscribed, caller, [this] { return all_arrived(); }, yields_after)) {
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

Status Channel::abandon() {
  fail(Fault::Abandoned, {rank_});
  return Status::Interrupted;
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
    if (!broken()) sleep_on(sleeping, 1);
    if (all_arrived()) return Status::Ok;

    const std::vector<int> gone =
        ranks_where([this](int rank) { return presence(rank) >= Presence::Closed; });
    // Looked at after the deaths: a rank may have finished this step and then left.
    const std::vector<int> late = ranks_where([this](int rank) { return !arrived(rank); });
    if (late.empty()) return Status::Ok;
    if (!gone.empty() || broken()) {
      if (caller.wants_to_stop()) return abandon();
      fail(Fault::Lost, gone);
      return Status::Broken;
    }
    const double waited = std::chrono::duration<double>(Clock::now() - start).count();
    if (!caller.keeps_waiting(waited, timeout, late)) return abandon();
    if (waited >= timeout) {
      fail(Fault::Timeout, to_blame(late));
      return Status::Broken;
    }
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
  if (sleeping.load(std::memory_order_relaxed) && sleeping.exchange(0)) wake_all(sleeping);
}

template <class Test>
std::vector<int> Channel::ranks_where(Test test) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < size_; ++rank) {
    if (test(rank)) ranks.push_back(rank);
  }
  return ranks;
}

void Channel::fail(Fault fault, const std::vector<int>& culprits, std::string_view report) {
  if (inherited_by_fork()) return;
  const std::lock_guard lock(failing_);
  if (broken()) return;
  // Written to this rank's own Control first, so that dying half-way leaves no torn record.
  Control& control = segment_.control(rank_);
  control.fault = fault;
  control.waited = timeout;
  control.report_bytes = report.copy(segment_.report(rank_), kReportBytes);
  for (int rank : culprits) control.culprits.set(rank);
  uint32_t nobody = 0;
  segment_.header().witness.compare_exchange_strong(nobody, rank_ + 1);
  wake(0);
  wake(1);
}

std::optional<Failure> Channel::failure() const {
  const int witness = static_cast<int>(segment_.header().witness) - 1;
  if (witness < 0) return std::nullopt;
  const Control& control = segment_.control(witness);
  return Failure{control.fault,
                 witness,
                 control.waited,
                 ranks_where([&](int rank) { return control.culprits[rank]; }),
                 {segment_.report(witness), control.report_bytes}};
}

void Channel::close() {
  if (inherited_by_fork()) return;
  withdraw_offer();
  segment_.control(rank_).presence = Presence::Closed;
  wake(0);
  wake(1);
}

}  // namespace distops::shm
