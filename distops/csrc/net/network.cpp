// Choosing a collective's algorithm, and waiting.

#include "net/network.h"

namespace distops::net {
namespace {

using namespace std::chrono_literals;

// About two crossings of a fast link. Taking the GIL back from a busy thread costs far more.
constexpr auto kKeepGilFor = 50us;
// Where ranks outnumber the cores, polling only keeps the peers from their work.
constexpr auto kOversubscribedPatience = 100us;

std::vector<std::vector<int>> members_of(const std::vector<int>& hosts) {
  std::vector<std::vector<int>> members(std::ranges::max(hosts) + 1);
  for (int rank = 0; rank < std::ssize(hosts); ++rank) members[hosts[rank]].push_back(rank);
  return members;
}

Team team_of(const std::vector<std::vector<int>>& members, int host, int few_hosts) {
  std::vector<int> leaders;
  for (const std::vector<int>& ranks : members) leaders.push_back(ranks[0]);
  return Team(leaders, host, std::ssize(leaders) <= few_hosts);
}

// Past this a second step costs less than the copies, or than the bytes that shares would save.
size_t short_bytes_for(const Team& team, int ranks) {
  const size_t usual = team.size() <= 2 ? 64 << 10 : 8 << 10;
  return std::clamp<size_t>(size_t{64} * ranks, usual, 256 << 10);  // room for a few numbers each
}

// What to do between two polls that found nothing. Sleeps grow with the wait, so that what does not
// end them is late by a small part of it.
void pause(Wire& wire, Clock::duration quiet, bool oversubscribed, Caller& caller) {
  if (quiet < kKeepGilFor && !oversubscribed) return shm::relax();
  caller.before_long_work();
  if (quiet < (oversubscribed && wire.is_our_own ? kOversubscribedPatience : wire.patience)) {
    sched_yield();
  } else {
    wire.sleep(std::clamp<Clock::duration>(quiet / 50, 50us, kTick / 2));
  }
}

}  // namespace

// Makes a wait inside the host one of the whole communicator's, with its deadline and its failures.
class Network::LocalCaller final : public Caller {
 public:
  explicit LocalCaller(Network& network) : network_(network), caller_(*network.caller_) {}
  void before_long_work() override { caller_.before_long_work(); }
  bool wants_to_stop() override { return caller_.wants_to_stop(); }
  bool keeps_waiting(double waited, double, std::span<const int>) override {
    return network_.keeps_waiting(caller_, waited);
  }

 private:
  Network& network_;
  Caller& caller_;
};

Network::Network(std::shared_ptr<Wire> wire, int rank, std::vector<int> hosts, shm::Channel* local,
                 bool in_rank_order, int few_hosts)
    : wire_(std::move(wire)),
      rank_(rank),
      size_(static_cast<int>(hosts.size())),
      hosts_(std::move(hosts)),
      members_(members_of(hosts_)),
      local_rank_(local ? local->rank() : 0),
      channel_(local),
      in_rank_order_(in_rank_order),
      leaders_(team_of(members_, hosts_[rank], few_hosts)),
      short_bytes_(short_bytes_for(leaders_, size_)),
      summary_bytes_(round_up(Summary::capacity(short_bytes_, size_), shm::kLine)),
      mailbox_(*wire_, size_),
      headers_(size_) {
  if (local) local_.emplace(*local);
  if (summary_bytes_ > shm::kSlotBytes) throw std::length_error("the job has too many ranks");
}

bool Network::usable() const {
  return !is_stopped_.load(std::memory_order_relaxed) && !inherited_by_fork() &&
         (!channel_ || channel_->usable());
}

bool Network::enter(const CallName& call, bool) {
  if (channel_) channel_->enter(call);
  return usable();
}

Status Network::perform(Kind kind, Exchange& exchange, Caller& caller) {
  // MPI moves control messages only when it is asked.
  if (!wire_->is_our_own && usable() && coarse_seconds() > asked_at_ + 0.015) {
    asked_at_ = coarse_seconds();
    if (!keeps_waiting(caller, 0)) return Status::Interrupted;
  }
  if (!usable()) return Status::Broken;
  if (exchange.meanwhile) std::exchange(exchange.meanwhile, {})();
  exchanges_.store(exchanges_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  caller_ = &caller;
  try {
    const Status status = carry_out(kind, exchange);
    finished_.store(exchanges_.load(std::memory_order_relaxed), std::memory_order_relaxed);
    return status;
  } catch (const Stopped& stopped) {
    abandon_step();
    return stopped.status;
  } catch (...) {
    abandon_step();
    throw;
  }
}

Status Network::carry_out(Kind kind, Exchange& exchange) {
  const bool may_be_in_parts = kind == Kind::Allreduce || kind == Kind::ReduceScatter;
  const std::optional<Reduction> parts =
      may_be_in_parts ? Reduction::in_parts(exchange, size_, !in_rank_order_) : std::nullopt;
  const Reduction* const reduction = parts ? &*parts : nullptr;
  const Summary summary = open(kind, exchange, reduction);
  const Headers headers{reinterpret_cast<char*>(headers_.data()), sizeof(Header), rank_,
                        exchange.header};
  if (Status status = exchange.verdict(headers, size_); status != Status::Ok) return status;
  if (summary.is_complete()) {
    deliver(kind, exchange, reduction, summary);
    return Status::Ok;
  }
  const auto sends = [](const Header& header) { return header.bytes > 0; };
  if (std::ranges::none_of(headers_, sends)) return Status::Ok;
  caller_->before_long_work();
  if (wire_->is_our_own) asked_at_ = coarse_seconds();
  if (size_ == 1) {
    exchange.fold ? fold_pairwise(kind, exchange) : move_pairwise(kind, exchange);
  } else if (kind == Kind::Allreduce) {
    allreduce_long(exchange, reduction);
  } else if (exchange.fold) {
    reduction ? reduce_scatter_long(exchange, *reduction) : fold_pairwise(kind, exchange);
  } else if (kind == Kind::Alltoall || exchange.receiver >= 0) {
    move_pairwise(kind, exchange);
  } else if (std::ranges::count_if(headers_, sends) == 1) {
    broadcast_long(exchange, std::ranges::find_if(headers_, sends) - headers_.begin());
  } else if (leaders_.is_direct && leaders_.size() == size_) {
    move_pairwise(kind, exchange);  // as few bytes, and nothing is packed
  } else {
    allgather_long(exchange);
  }
  room_ = {};
  return Status::Ok;
}

void Network::before_wire(Caller& caller) const {
  // A thread inside MPI may hold its lock and want the GIL, for an operation of the program's.
  if (!wire_->is_our_own) caller.before_long_work();
}

void Network::post(bool is_send, int peer, const char* data, size_t bytes, void* owner) {
  if (bytes == 0) return;
  before_wire(*caller_);
  if (posted_ == requests_.size()) requests_.emplace_back();
  Request& request = requests_[posted_++];
  request.is_send = is_send, request.peer = peer, request.owner = owner;
  request.data = const_cast<char*>(data), request.bytes = bytes;
  if (is_send) ++counts.messages, counts.bytes += bytes;
  wire_->post(request);
}

void Network::finish_step() {
  counts.steps += posted_ > 0;
  for (size_t at = 0; at < posted_; ++at) {
    if (wire_->test(requests_[at])) continue;
    const Clock::time_point start = Clock::now();
    for (Clock::time_point ticked = start; !wire_->test(requests_[at]);) {
      const Clock::time_point now = Clock::now();
      if (now - ticked >= kTick) {
        ticked = now;
        if (!keeps_waiting(*caller_, std::chrono::duration<double>(now - start).count())) {
          throw Stopped{Status::Interrupted};
        }
        if (!usable()) throw Stopped{Status::Broken};
      }
      pause(*wire_, now - start, oversubscribed, *caller_);
    }
  }
  posted_ = 0;
}

void Network::abandon_step() {
  for (size_t at = 0; at < posted_; ++at) {
    Request& request = requests_[at];
    if (!request.is_unfinished()) continue;
    wire_->abandon(request, request.owner
                                ? keep(request.owner, *caller_)
                                : Keeper(room_.memory ? room_.memory : summaries_.memory));
  }
  posted_ = 0, room_ = {};
}

// For a long call that never has to wait. Each look takes the GIL.
void Network::look_for_signals() {
  if (coarse_seconds() < asked_at_ + 0.05) return;
  asked_at_ = coarse_seconds();
  if (caller_->wants_to_stop()) throw Stopped{Status::Interrupted};
  if (!usable()) throw Stopped{Status::Broken};  // a handler may have closed it
}

char* Network::reserve(size_t bytes) {
  room_ = Transport::allocate(bytes, *caller_);
  return room_.piece.data;
}

void Network::on_host(Status (shm::SharedMemory::*collective)(Exchange&, Caller&),
                      Exchange exchange) {
  exchange.header.bytes = std::ranges::max(exchange.sources, {}, &Piece::bytes).bytes;
  LocalCaller caller(*this);
  if (Status status = (*local_.*collective)(exchange, caller); status != Status::Ok) {
    throw Stopped{status};
  }
}

void Network::step_on_host() {
  Exchange exchange{.header = {}};
  LocalCaller caller(*this);
  if (Status status = channel_->agree(exchange, caller); status != Status::Ok)
    throw Stopped{status};
}

Progress Network::try_send(int peer, const Envelope& envelope, const Piece& data, bool is_busy,
                           Caller& caller) {
  if (hosts_[peer] == hosts_[rank_]) {
    return local_->try_send(local_rank_of(peer), envelope, data, is_busy, caller);
  }
  if (!usable()) return Progress::None;
  data.bytes > kLongWorkBytes ? caller.before_long_work() : before_wire(caller);
  return mailbox_.try_send(peer, envelope, data);
}

Progress Network::probe(int peer, Envelope& envelope, Caller& caller) {
  if (hosts_[peer] == hosts_[rank_]) {
    return local_->probe(local_rank_of(peer), envelope, caller);
  }
  if (!usable()) return Progress::None;
  before_wire(caller);
  return mailbox_.probe(peer, envelope);
}

Progress Network::try_recv(int peer, const Piece& data, Caller& caller) {
  if (hosts_[peer] == hosts_[rank_]) {
    return local_->try_recv(local_rank_of(peer), data, caller);
  }
  if (!usable()) return Progress::None;
  data.bytes > kLongWorkBytes ? caller.before_long_work() : before_wire(caller);
  return mailbox_.try_recv(peer, data);
}

void Network::stop_transfers(Caller& caller) {
  if (!inherited_by_fork()) mailbox_.stop([&](void* owner) { return keep(owner, caller); });
}

void Network::wait(FunctionRef<bool()> ready, bool spins, Caller& caller) {
  const Clock::time_point start = Clock::now();
  if (spins) quiet_since_ = start;
  for (Clock::time_point now = start; now - start < kTick && !ready(); now = Clock::now()) {
    pause(*wire_, now - quiet_since_.load(), oversubscribed, caller);
  }
}

}  // namespace distops::net
