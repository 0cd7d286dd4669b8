#include "net/fabric.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <cstring>
#include <system_error>
#include <thread>

namespace distops::net {
namespace {

using namespace std::chrono_literals;
using enum Request::State;

// A caller greets as soon as its thread runs. Those that do not may take only so many descriptors.
constexpr size_t kMostStrangers = 128, kWakingsPerSweep = 32;
constexpr double kStrangerSeconds = 30;
// For data connections, which cannot be slept on without waking for their data.
constexpr auto kConnectingPause = 200us, kIdlePause = 250'000us;
constexpr auto kLinger = 400ms;

template <size_t kCount>
bool sleep_on(std::array<int, kCount> descriptors, std::chrono::nanoseconds most) {
  std::array<pollfd, kCount> watched;
  for (size_t at = 0; at < kCount; ++at) watched[at] = {descriptors[at], POLLIN, 0};
  const timespec span{most.count() / 1'000'000'000, most.count() % 1'000'000'000};
  return ppoll(watched.data(), kCount, &span, nullptr) > 0;
}

}  // namespace

// Control messages on one connection. Each goes in parts, whose first word says how much is left.
struct Fabric::Stream {
  struct Part {
    uint64_t left;
    char data[(16 << 10) - sizeof(left)];
    size_t bytes() const { return std::min<size_t>(left, sizeof(data)); }
  };
  Request sending, receiving;
  Part out, in;
  std::deque<std::string> unsent;
  size_t sent = 0;  // of the first of those
  std::string message;

  bool has_work() const {
    return !receiving.is_unfinished() || !(unsent.empty() || sending.is_unfinished());
  }
};

Fabric::Fabric(const std::string& library, const std::string& ip)
    : provider_(std::make_shared<Provider>(library, ip)),
      control_(std::make_unique<Domain>(provider_, true)),
      data_(std::make_unique<Domain>(provider_, false)),
      bell_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (bell_ < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
}

Fabric::~Fabric() {
  close();
  ::close(bell_);
  if (generation_ == shm::fork_generation) return;
  // A forked child shares the queues with its parent, so it must leave them be.
  static_cast<void>(control_.release()), static_cast<void>(data_.release());
}

void Fabric::close() {
  if (!is_usable()) return;
  const std::scoped_lock lock(control_->mutex, data_->mutex);
  is_closed_ = true;
  data_->close_all();
  control_->close_all();
  streams_.clear();
  for (Listener& listener : std::exchange(listeners_, {})) close_listener(listener);
  wake();
}

int Fabric::listen(const std::string& ip, int port) {
  const std::lock_guard lock(control_->mutex);
  const auto forks = sockets::hold_forks();
  ofi::fid_fabric* const fabric = provider_->fabric();
  Listener it{nullptr, {}, -1};
  provider_->check(
      fabric->ops->passive_ep(fabric, provider_->info_for(ip, port).get(), &it.endpoint, nullptr),
      "fi_passive_ep");
  ofi::fid* const endpoint = &it.endpoint->fid;
  try {
    size_t bytes = it.address.bytes;
    provider_->check(endpoint->ops->bind(endpoint, &control_->event_queue()->fid, 0),
                     "fi_pep_bind");
    provider_->check(it.endpoint->cm->getname(endpoint, &it.address.either, &bytes), "fi_getname");
    it.socket = sockets::adopt(it.address, nullptr);
    provider_->check(it.endpoint->cm->listen(it.endpoint), "fi_listen");
  } catch (...) {
    sockets::release(it.socket);
    close_object(it.endpoint);
    throw;
  }
  listeners_.push_back(it);
  return it.address.port();
}

void Fabric::stop_listening(int port) {
  if (!is_usable()) return;
  const std::lock_guard lock(control_->mutex);
  const auto found =
      std::ranges::find(listeners_, port, [](auto& it) { return it.address.port(); });
  if (found == listeners_.end()) return;
  close_listener(*found);
  listeners_.erase(found);
}

// The provider would go on using a closed listener for those that it has not heard out.
void Fabric::close_listener(Listener& listener) {
  shutdown(listener.socket, SHUT_RD);
  for (int tries = 0; tries < 64; ++tries) {
    control_->refuse_calls(listener.endpoint);
    std::erase_if(calls_, [&](auto& entry) {
      if (entry.second.listener != listener.endpoint) return false;
      entry.second.reject("");
      return true;
    });
    if (!sockets::dismiss_strangers(listener.address, 0, 0)) break;
  }
  const auto forks = sockets::hold_forks();
  sockets::release(listener.socket);
  close_object(listener.endpoint);
}

void Fabric::connect(uint64_t id, const std::string& ip, int port, const std::string& greeting) {
  const Address address(ip, port);
  if (!is_usable()) return;
  const std::lock_guard lock(domain_of(id).mutex);
  domain_of(id).connect(id, address, greeting);
  if (!(id & kIsData)) open_stream(id);
  wake();
}

void Fabric::accept(uint64_t call, uint64_t id, const std::string& answer) {
  if (!is_usable()) return;
  const std::scoped_lock lock(control_->mutex, data_->mutex);
  if (auto entry = calls_.extract(call)) {
    domain_of(id).accept(id, entry.mapped(), answer);
    if (!(id & kIsData)) open_stream(id);
  }
}

void Fabric::reject(uint64_t call, const std::string& answer) {
  if (!is_usable()) return;
  const std::lock_guard lock(control_->mutex);
  if (auto entry = calls_.extract(call)) entry.mapped().reject(answer);
}

void Fabric::drop(uint64_t id) {
  if (!is_usable()) return;
  const std::lock_guard lock(domain_of(id).mutex);
  domain_of(id).close(id);
  if (!(id & kIsData)) streams_.erase(id);
}

void Fabric::open_stream(uint64_t id) {
  Stream& stream = *(streams_[id] = std::make_unique<Stream>());
  stream.sending.is_send = true, stream.sending.data = reinterpret_cast<char*>(&stream.out);
  stream.receiving.data = reinterpret_cast<char*>(&stream.in);
  stream.receiving.bytes = sizeof(stream.in);
}

void Fabric::send(uint64_t id, const std::string& message) {
  if (!is_usable()) return;
  const std::lock_guard lock(control_->mutex);
  const auto found = streams_.find(id);
  if (found == streams_.end()) return;
  found->second->unsent.push_back(message);
  control_->progress();
  move_messages(id, *found->second);
  if (found->second->sending.state == Pending || !inbox_.empty()) wake();
}

void Fabric::send_more(uint64_t id, Stream& stream) {
  while (!stream.unsent.empty() && !stream.sending.is_unfinished()) {
    const std::string& message = stream.unsent.front();
    stream.out.left = message.size() - stream.sent;
    stream.sent += message.copy(stream.out.data, stream.out.bytes(), stream.sent);
    if (stream.sent == message.size()) stream.unsent.pop_front(), stream.sent = 0;
    stream.sending.bytes = sizeof(stream.out.left) + stream.out.bytes();
    control_->post(id, stream.sending);
    control_->progress();
  }
}

bool Fabric::has_unsent() {
  if (!is_usable()) return false;
  const std::lock_guard lock(control_->mutex);
  return std::ranges::any_of(streams_, [](auto& entry) {
    const Request::State state = entry.second->sending.state;
    return state == Pending || (state != Failed && !entry.second->unsent.empty());
  });
}

void Fabric::trust(uint64_t id) {
  if (!is_usable()) return;
  const std::lock_guard lock(domain_of(id).mutex);
  domain_of(id).open(id);
}

// It reads first: a send that fails ends the connection, and with it the peer's unread last words.
void Fabric::move_messages(uint64_t id, Stream& stream) {
  while (!stream.receiving.is_unfinished()) {
    if (stream.receiving.state == Done) {
      stream.message.append(stream.in.data, stream.in.bytes());
      if (stream.in.left == stream.in.bytes()) {
        inbox_.push_back({Event::Kind::Message, id, 0, std::exchange(stream.message, {})});
      }
    }
    control_->post(id, stream.receiving);
    control_->progress();
  }
  send_more(id, stream);
}

void Fabric::read_control(std::vector<Event>& events) {
  std::vector<Event> changes;
  control_->read_events(changes, [&](Domain::Call call) {
    calls_.emplace(++last_call_, std::move(call));
    return last_call_;
  });
  control_->progress();
  // A connection's last messages come before its end.
  for (auto& [id, stream] : streams_) move_messages(id, *stream);
  std::ranges::move(std::exchange(inbox_, {}), std::back_inserter(events));
  std::ranges::move(changes, std::back_inserter(events));
}

void Fabric::dismiss_strangers() {
  const bool is_due = (strangers_ || wakings_) && coarse_seconds() > swept_at_ + 1;
  if (!is_due && wakings_ < kWakingsPerSweep) return;
  strangers_ = wakings_ = 0, swept_at_ = coarse_seconds();
  for (const Listener& listener : listeners_) {
    strangers_ += sockets::dismiss_strangers(listener.address, kMostStrangers, kStrangerSeconds);
  }
}

std::vector<Event> Fabric::wait() {
  std::vector<Event> events;
  while (is_usable()) {
    eventfd_t rings = 0;
    eventfd_read(bell_, &rings);
    std::chrono::nanoseconds pause = kIdlePause;
    {
      const std::lock_guard lock(data_->mutex);
      if (is_closed_) break;
      data_->read_events(events, {});
      for (uint64_t id : std::exchange(wanted_, {}))
        events.push_back({Event::Kind::Wanted, id, 0, ""});
      if (data_->is_connecting()) pause = kConnectingPause;
    }
    {
      const std::lock_guard lock(control_->mutex);
      if (is_closed_) break;
      if (events.empty() && calls_.empty()) dismiss_strangers();
      read_control(events);
      const auto has_work = [](auto& entry) { return entry.second->has_work(); };
      if (std::ranges::any_of(streams_, has_work) || !control_->may_sleep(true)) pause = {};
    }
    if (!events.empty()) break;
    const auto [completions, changes] = control_->descriptors();
    const bool was_woken = sleep_on(std::array{completions, changes, bell_}, pause);
    const std::lock_guard lock(control_->mutex);
    wakings_ += was_woken;
  }
  return events;
}

void Fabric::wake() { eventfd_write(bell_, 1); }

FabricWire::FabricWire(std::shared_ptr<Fabric> fabric, uint32_t number, int size)
    : Wire(true, 1ms),
      fabric_(std::move(fabric)),
      domain_(*fabric_->data_),
      number_(number),
      uses_(size) {}

void FabricWire::post(Request& request) {
  const uint64_t id = connection_of(request);
  const std::lock_guard lock(domain_.mutex);
  Use& use = use_of(request);
  if (use == Use::Closed || !fabric_->is_usable()) return void(request.state = Failed);
  if (use == Use::None && request.is_send) {
    use = Use::Wanted;
    if (!domain_.has(id)) fabric_->wanted_.push_back(id), fabric_->wake();
  }
  domain_.post(id, request);
}

bool FabricWire::test(Request& request) {
  if (request.state.load(std::memory_order_acquire) == Pending) {
    const std::lock_guard lock(domain_.mutex);
    if (fabric_->is_usable()) domain_.progress();
  }
  const Request::State state = request.state.load(std::memory_order_acquire);
  if (state == Failed && fabric_->is_usable()) {
    const std::lock_guard lock(domain_.mutex);
    const int error = domain_.error_of(connection_of(request));
    note_break(request.peer, error ? std::strerror(error) : "its connection has ended");
  }
  return state == Done;
}

void FabricWire::abandon(Request& request, Keeper) {
  if (!fabric_->is_usable()) return;
  const std::lock_guard lock(domain_.mutex);
  use_of(request) = Use::Closed;
  domain_.close(connection_of(request));
  request.state = Idle;
}

bool FabricWire::has_heard_from(int peer) {
  const std::lock_guard lock(domain_.mutex);
  return domain_.has(connection_of(peer, Fabric::Route::Incoming));
}

bool FabricWire::has_unsent(int peer, Fabric::Route route) {
  const std::lock_guard lock(domain_.mutex);
  return domain_.unsent_bytes(connection_of(peer, route));
}

void FabricWire::close() {
  if (!fabric_->is_usable()) return;
  // The peers are reading the end of the last collective, which a container would not outlive.
  const Clock::time_point end = Clock::now() + kLinger;
  for (int peer = 0; peer < std::ssize(uses_); ++peer) {
    while (has_unsent(peer, Fabric::Route::Collectives) && Clock::now() < end) {
      std::this_thread::sleep_for(kConnectingPause);
    }
  }
  const std::lock_guard lock(domain_.mutex);
  for (auto& uses : uses_) uses.fill(Use::Closed);
  domain_.close_range(connection_of(0, {}), Fabric::data_connection(number_ + 1, 0, {}));
}

void FabricWire::sleep(Clock::duration most) {
  {
    const std::lock_guard lock(domain_.mutex);
    if (fabric_->is_usable() && !domain_.may_sleep(false)) return domain_.progress();
  }
  sleep_on(std::array{domain_.descriptors()[0]}, most);
}

}  // namespace distops::net
