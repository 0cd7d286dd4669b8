#include "transport/matcher.h"

#include "transport/futex.h"

namespace distops {

using Outcome = Operation::Outcome;
using Content = Envelope::Content;

namespace {

// Visits each source and tag by which a receive could ask for a message.
template <class Visit>
void for_each_pattern(int rank, int64_t tag, Visit visit) {
  visit(rank, tag), visit(kAnySource, tag);
  if (tag >= 0) visit(rank, kAnyTag), visit(kAnySource, kAnyTag);
}

}  // namespace

// Nobody blocks on the mutex while it holds the GIL, so the mutex's holder may take the GIL.
class Matcher::Lock {
 public:
  Lock(Matcher& matcher, Caller& caller) : matcher_(matcher) {
    const std::thread::id me = std::this_thread::get_id();
    if (matcher.holder_.load(std::memory_order_relaxed) == me) throw Reentered();
    // A mutex is not fair, and a thread that polls would win it back every time.
    const bool defers = matcher.contenders_.load(std::memory_order_relaxed);
    if (defers || !matcher.mutex_.try_lock()) {
      caller.before_long_work();
      if (defers) std::this_thread::yield();
      ++matcher.contenders_;
      matcher.mutex_.lock();
      --matcher.contenders_;
    }
    matcher.holder_.store(me, std::memory_order_relaxed);
  }
  ~Lock() {
    matcher_.holder_.store({}, std::memory_order_relaxed);
    matcher_.mutex_.unlock();
  }
  Lock(const Lock&) = delete;

 private:
  Matcher& matcher_;
};

Matcher::Matcher(Transport& transport, int rank, int size)
    : transport_(transport), rank_(rank), peers_(size) {}

void Matcher::post(std::span<Operation* const> operations, News& news, Caller& caller) {
  const Lock lock(*this, caller);
  if (stopped_) return;
  for (Operation* operation : operations) {
    operation->order_ = ++order_;
    operation->awaited.store(operation->peer, std::memory_order_relaxed);
    if (operation->kind == Operation::Kind::Send) {
      start_send(*operation, caller);
    } else {
      start_receive(*operation, caller);
    }
  }
  progress(caller);
  for (Operation* operation : operations) {
    if (operation->is_eager && operation->outcome == Outcome::Pending) detach(*operation, caller);
  }
  take(news);
}

void Matcher::poll(News& news, Caller& caller) { post({}, news, caller); }

bool Matcher::cancel(Operation& operation, Caller& caller) {
  const Lock lock(*this, caller);
  if (stopped_ || !posted_.contains({operation.peer, operation.envelope.tag, operation.order_})) {
    return false;
  }
  withdraw(operation);
  return true;
}

void Matcher::wait(uint32_t seen, bool spins, News& news, Caller& caller) {
  // A look for signals takes the GIL, which is dear beside a busy thread.
  constexpr double kMovingSeconds = 0.05;
  bool moved = false;
  const auto ready = [&] {
    const Lock lock(*this, caller);
    if (stopped_) return true;
    moved = progress(caller);
    take(news);
    return moved || changes_ != seen;
  };
  for (double start = 0;; spins = true) {
    moved = false;
    transport_.wait(ready, spins, caller);
    if (!moved || changes_ != seen) return;
    if (!start) start = coarse_seconds();
    if (coarse_seconds() > start + kMovingSeconds) return;
  }
}

void Matcher::notify() {
  ++changes_;
  transport_.notify();
}

std::vector<Matcher::Unexpected> Matcher::unexpected(size_t most, bool peeks, Caller& caller) {
  if (is_held_by_this_thread()) return {};
  const Lock lock(*this, caller);
  for (int rank = 0; peeks && !wanted_from_any_ && rank < std::ssize(peers_); ++rank) {
    Peer& peer = peers_[rank];
    // Twice, since a probe of MPI's that finds nothing may itself have brought something in.
    for (int looks = 2; looks-- && !stopped_ && rank != rank_;) {
      if (peer.is_read() || peer.is_arriving) break;
      peer.is_arriving = transport_.probe(rank, peer.envelope, caller) == Progress::Done;
      if (peer.is_arriving) peer.unexpected = keep(rank, peer.envelope);
    }
  }
  std::vector<Unexpected> found;
  for (auto at = unexpected_.begin(); at != unexpected_.end() && found.size() < most; ++at) {
    found.push_back({at->peer, at->number, at->envelope.tag});
  }
  return found;
}

void Matcher::stop(News& news, Caller& caller) {
  // A signal handler that closes the communicator may have interrupted the holder, which looks at
  // `stopped_` after each call of the transport.
  std::optional<Lock> lock;
  if (!is_held_by_this_thread()) lock.emplace(*this, caller);
  stopped_ = true;
  transport_.stop_transfers(caller);
  take(news);
  notify();
}

void Matcher::start_send(Operation& send, Caller& caller) {
  if (send.peer != rank_) {
    Peer& peer = peers_[send.peer];
    (peer.first_send ? peer.last_send->next_ : peer.first_send) = &send;
    peer.last_send = &send;
    return activate(send.peer);
  }
  Block block;
  try {
    block = transport_.allocate(send.data.bytes, caller);
  } catch (const std::bad_alloc&) {
    return finish(send, Outcome::NoMemory);
  }
  if (send.data.bytes > kLongWorkBytes) caller.before_long_work();
  send.data.read(block.piece.data);
  if (Operation* const taker = find_taker(rank_, send.envelope, true)) {
    taker->block = std::move(block);
    deliver(*taker, caller);
  } else {
    Message& message = *keep(rank_, send.envelope);
    message.block = std::move(block);
    message.has_come = true;
  }
  peers_[rank_].count_arrival();
  finish(send, Outcome::Done);
}

void Matcher::detach(Operation& send, Caller& caller) {
  send.block = transport_.allocate(send.data.bytes, caller);
  send.data.read(send.block.piece.data);
  send.data = send.block.piece;
}

void Matcher::start_receive(Operation& receive, Caller& caller) {
  const auto message = first_unexpected(receive.peer, receive.envelope.tag);
  if (message == unexpected_.end()) {
    const Key key{receive.peer, receive.envelope.tag, receive.order_};
    if (spare_node_) spare_node_.key() = key, spare_node_.mapped() = &receive;
    receive.place_ = spare_node_ ? posted_.insert(std::move(spare_node_)).position
                                 : posted_.emplace(key, &receive).first;
    wildcards_ += receive.peer == kAnySource || receive.envelope.tag == kAnyTag;
    if (receive.peer != kAnySource) {
      ++peers_[receive.peer].wanted;
      activate(receive.peer);
    } else if (wanted_from_any_++ == 0) {
      for (size_t rank = 0; rank < peers_.size(); ++rank) activate(static_cast<int>(rank));
    }
  } else if (offer(receive, message->peer, message->envelope, message->has_come)) {
    receive.block = std::move(message->block);
    if (message->has_come) {
      deliver(receive, caller);
    } else {
      peers_[message->peer].taker = &receive;
      activate(message->peer);
    }
    forget(message);
  }
}

bool Matcher::progress(Caller& caller) {
  bool moved = false;
  // Each peer is first in turn, so that none starves a receive from any source.
  if (wanted_from_any_ && !active_.empty()) {
    std::swap(active_[0], active_[++rotation_ % active_.size()]);
  }
  for (size_t at = 0; at < active_.size() && !stopped_;) {
    const int rank = active_[at];
    Peer& peer = peers_[rank];
    moved |= send_to(rank, caller);
    moved |= receive_from(rank, caller);
    if (peer.first_send || peer.is_read() || wanted_from_any_) {
      ++at;
    } else {
      peer.is_active = false;
      active_[at] = active_.back();
      active_.pop_back();
    }
  }
  return moved;
}

bool Matcher::send_to(int rank, Caller& caller) {
  Peer& peer = peers_[rank];
  bool moved = false;
  while (Operation* const send = peer.first_send) {
    const Progress progress =
        transport_.try_send(rank, send->envelope, send->data, send->in_background, caller);
    moved |= progress != Progress::None;
    if (progress != Progress::Done || stopped_) break;
    peer.first_send = send->next_;
    finish(*send, Outcome::Done);
  }
  return moved;
}

bool Matcher::receive_from(int rank, Caller& caller) {
  Peer& peer = peers_[rank];
  bool moved = false;
  while (!stopped_ && (peer.is_read() || wanted_from_any_)) {
    if (!peer.is_arriving) {
      const Progress progress = transport_.probe(rank, peer.envelope, caller);
      moved |= progress != Progress::None;
      if (progress != Progress::Done || stopped_) break;
      peer.is_arriving = true;
      peer.taker = find_taker(rank, peer.envelope);
      if (!peer.taker) peer.unexpected = keep(rank, peer.envelope);
      continue;  // after a probe, the data stays where it is until it is wanted
    }
    Block& block = peer.taker ? peer.taker->block : peer.unexpected->block;
    if (!block.memory && !(peer.taker && peer.taker->fills)) {
      try {
        block = transport_.allocate(peer.envelope.bytes, caller);
      } catch (const std::bad_alloc&) {
        lack_memory(rank);
        continue;
      }
    }
    const Progress progress =
        transport_.try_recv(rank, block.memory ? block.piece : peer.taker->data, caller);
    moved |= progress != Progress::None;
    if (progress != Progress::Done || stopped_) break;
    peer.is_arriving = false;
    peer.count_arrival();
    release_unfit(peer);
    if (peer.envelope.content == Content::Request) {
      news_.announced.push_back({rank, peer.envelope, block, peer.taker});
      ++changes_;
    }
    if (Operation* const taker = std::exchange(peer.taker, nullptr)) {
      deliver(*taker, caller);
    } else {
      peer.unexpected->has_come = true;
    }
  }
  return moved;
}

// The receive that cannot go on without that memory fails, and the message stays.
void Matcher::lack_memory(int rank) {
  Peer& peer = peers_[rank];
  if (!peer.unfit.empty()) return release_unfit(peer);
  Operation* receive = std::exchange(peer.taker, nullptr);
  if (receive) {
    peer.unexpected = keep(rank, peer.envelope);
  } else {
    receive = posted_.lower_bound({peer.wanted ? rank : kAnySource, kAnyTag, 0})->second;
    withdraw(*receive);
    receive->peer = rank, receive->envelope = peer.envelope;
  }
  finish(*receive, Outcome::NoMemory);
  // A later receive may have been posted for this message, which it must not overtake.
  if (Operation* const next = find_taker(rank, peer.envelope)) {
    forget(peer.unexpected);
    peer.taker = next;
  }
}

Operation* Matcher::find_taker(int rank, const Envelope& envelope, bool has_come) {
  while (Operation* const receive = first_posted(rank, envelope.tag)) {
    withdraw(*receive);
    if (offer(*receive, rank, envelope, has_come)) return receive;
  }
  return nullptr;
}

Operation* Matcher::first_posted(int rank, int64_t tag) const {
  Operation* first = nullptr;
  const auto consider = [&](int peer, int64_t wanted) {
    const auto found = posted_.lower_bound({peer, wanted, 0});
    if (found == posted_.end()) return;
    const auto [its_peer, its_tag, order] = found->first;
    if (its_peer == peer && its_tag == wanted && (!first || order < first->order_)) {
      first = found->second;
    }
  };
  wildcards_ ? for_each_pattern(rank, tag, consider) : consider(rank, tag);
  return first;
}

Matcher::Messages::iterator Matcher::first_unexpected(int rank, int64_t tag) {
  const auto found = unexpected_by_key_.lower_bound({rank, tag, 0});
  const bool matches = found != unexpected_by_key_.end() && std::get<0>(found->first) == rank &&
                       std::get<1>(found->first) == tag;
  return matches ? found->second : unexpected_.end();
}

Matcher::Messages::iterator Matcher::keep(int rank, Envelope envelope) {
  const auto message = unexpected_.insert(
      unexpected_.end(), {rank, std::move(envelope), ++order_, arrived(rank) + 1, {}});
  for_each_pattern(rank, message->envelope.tag, [&](int peer, int64_t tag) {
    unexpected_by_key_[{peer, tag, message->order}] = message;
  });
  return message;
}

void Matcher::forget(Messages::iterator message) {
  for_each_pattern(message->peer, message->envelope.tag, [&](int peer, int64_t tag) {
    unexpected_by_key_.erase({peer, tag, message->order});
  });
  unexpected_.erase(message);
}

// Returns whether the receive takes the message.
bool Matcher::offer(Operation& receive, int rank, const Envelope& envelope, bool has_come) {
  receive.peer = rank, receive.envelope = envelope;
  receive.awaited.store(rank, std::memory_order_relaxed);
  if (receive.kind == Operation::Kind::Probe) {
    finish(receive, Outcome::Done);
  } else if (receive.takes_any) {
    const std::string& type = envelope.description;
    receive.fills &= envelope.bytes <= receive.data.bytes &&
                     (type[0] == 0 || type.starts_with(receive.expected));
    receive.data = receive.data.part({0, envelope.bytes});
    return true;
  } else if (receive.takes_objects == (envelope.content == Content::Object) &&
             envelope.description.starts_with(receive.expected)) {
    return true;
  } else if (has_come) {
    finish(receive, Outcome::Unfit);
  } else {
    peers_[rank].unfit.push_back(&receive);
    activate(rank);
  }
  return false;
}

void Matcher::release_unfit(Peer& peer) {
  for (Operation* receive : peer.unfit) finish(*receive, Outcome::Unfit);
  peer.unfit.clear();
}

void Matcher::withdraw(Operation& receive) {
  spare_node_ = posted_.extract(receive.place_);
  wildcards_ -= receive.peer == kAnySource || receive.envelope.tag == kAnyTag;
  --(receive.peer == kAnySource ? wanted_from_any_ : peers_[receive.peer].wanted);
}

void Matcher::deliver(Operation& receive, Caller& caller) {
  if (receive.fills && receive.block.memory) {
    if (receive.data.bytes > kLongWorkBytes) caller.before_long_work();
    receive.data.write(receive.block.piece.data);
  }
  finish(receive, Outcome::Done);
}

void Matcher::finish(Operation& operation, Outcome outcome) {
  operation.outcome = outcome;
  news_.finished.push_back(&operation);
  ++changes_;
}

void Matcher::activate(int rank) {
  if (rank != rank_ && !std::exchange(peers_[rank].is_active, true)) active_.push_back(rank);
}

void Matcher::take(News& news) {
  for (Operation* operation : news_.finished) news.finished.push_back(operation);
  news_.finished.clear();
  for (Announcement& each : news_.announced) news.announced.push_back(std::move(each));
  news_.announced.clear();
}

}  // namespace distops
