#include "net/domain.h"

#include <cstring>
#include <system_error>

#include "net/library.h"

namespace distops::net {

using namespace ofi;

Provider::Provider(const std::string& path, const std::string& ip) : ip_(ip) {
  const Library library(path);
  int (*open_fabric)(fi_fabric_attr*, fid_fabric**, void*);
  library.find("fi_getinfo", get_info_);
  library.find("fi_dupinfo", duplicate_);
  library.find("fi_freeinfo", free_);
  library.find("fi_strerror", error_text_);
  library.find("fi_fabric", open_fabric);
  check(open_fabric(own_info()->fabric_attr, &fabric_, nullptr), "fi_fabric");
}

Provider::~Provider() { close_object(fabric_); }

Provider::Info Provider::info_for(const std::string& ip, int port) const {
  const Info hints = own(duplicate_(nullptr));
  hints->caps = kMsg, hints->ep_attr->type = kEpMsg, hints->domain_attr->threading = kThreadDomain;
  hints->fabric_attr->prov_name = strdup("tcp");
  fi_info* found = nullptr;
  check(get_info_(kVersion, ip.c_str(), std::to_string(port).c_str(), kSource, hints.get(), &found),
        "fi_getinfo");
  return own(found);
}

void Provider::check(ssize_t code, const char* what) const {
  if (code >= 0) return;
  const int number = static_cast<int>(-code);  // the low ones are errno's
  throw std::system_error(number, std::generic_category(),
                          number < 256 ? what : std::string(what) + ": " + error_text_(number));
}

Domain::Domain(std::shared_ptr<Provider> provider, bool watches_links)
    : provider_(std::move(provider)), info_(provider_->own_info()), watches_links_(watches_links) {
  fid_fabric* const fabric = provider_->fabric();
  // With any other way of waiting, the provider would start a thread that does not take the mutex.
  fi_eq_attr for_events{.wait_obj = kWaitFd};
  fi_cq_attr for_completions{.format = kCqFormatContext, .wait_obj = kWaitFd};
  try {
    provider_->check(fabric->ops->domain(fabric, info_.get(), &domain_, nullptr), "fi_domain");
    provider_->check(fabric->ops->eq_open(fabric, &for_events, &events_, nullptr), "fi_eq_open");
    provider_->check(domain_->ops->cq_open(domain_, &for_completions, &completions_, nullptr),
                     "fi_cq_open");
    for (int* descriptor = descriptors_.data(); fid* queue : {&completions_->fid, &events_->fid}) {
      provider_->check(queue->ops->control(queue, kGetWait, descriptor++), "fi_control");
    }
  } catch (...) {
    release();
    throw;
  }
}

Domain::~Domain() {
  close_all();
  release();
}

void Domain::release() { close_object(completions_), close_object(domain_), close_object(events_); }

void Domain::make_endpoint(Connection& connection, fi_info* info) {
  provider_->check(domain_->ops->endpoint(domain_, info, &connection.endpoint, nullptr),
                   "fi_endpoint");
  fid* const endpoint = &connection.endpoint->fid;
  by_endpoint_[endpoint] = connection.id;
  provider_->check(endpoint->ops->bind(endpoint, &events_->fid, 0), "fi_ep_bind");
  provider_->check(endpoint->ops->bind(endpoint, &completions_->fid, kSend | kRecv), "fi_ep_bind");
  provider_->check(endpoint->ops->control(endpoint, kEnable, nullptr), "fi_enable");
  change(connection, Connection::State::Connecting);
}

void Domain::adopt_socket(Connection& connection, const Address& peer, bool is_calling) {
  Address own;
  size_t bytes = own.bytes;
  connection.endpoint->cm->getname(&connection.endpoint->fid, &own.either, &bytes);
  connection.socket = sockets::adopt(own, &peer, is_calling);
  if (watches_links_) sockets::watch_link(connection.socket);
}

void Domain::connect(uint64_t id, const Address& to, const std::string& greeting) {
  Connection& connection = connections_[id];
  connection.id = id;
  const auto lock = sockets::hold_forks();
  try {
    make_endpoint(connection, info_.get());
    fid_ep* const endpoint = connection.endpoint;
    provider_->check(endpoint->cm->connect(endpoint, &to.either, greeting.data(), greeting.size()),
                     "fi_connect");
    adopt_socket(connection, to, true);
  } catch (const std::system_error& error) {
    end(connection, error.code().value());
  }
}

void Domain::accept(uint64_t id, Call& call, const std::string& answer) {
  Connection& connection = connections_[id];
  connection.id = id;
  const auto lock = sockets::hold_forks();
  try {
    make_endpoint(connection, call.info.get());
    adopt_socket(connection, Address(call.info->dest_addr, call.info->dest_addrlen), false);
    fid_ep* const endpoint = connection.endpoint;
    provider_->check(endpoint->cm->accept(endpoint, answer.data(), answer.size()), "fi_accept");
  } catch (const std::system_error& error) {
    end(connection, error.code().value());
  }
}

void Domain::open(uint64_t id) {
  const auto found = connections_.find(id);
  if (found == connections_.end() || found->second.state != Connection::State::Made) return;
  change(found->second, Connection::State::Open);
}

void Domain::post(uint64_t id, Request& request) {
  request.state.store(Request::State::Pending, std::memory_order_relaxed);
  Connection& connection = connections_[id];
  if (connection.state < Connection::State::Open) return connection.waiting.push_back(&request);
  start(connection, request);
}

// No queue is ever full here, so "try again" too means that the connection has ended.
void Domain::start(Connection& connection, Request& request) {
  fid_ep* const to = connection.endpoint;
  if (connection.state == Connection::State::Ended ||
      (request.is_send ? to->msg->send(to, request.data, request.bytes, nullptr, 0, &request)
                       : to->msg->recv(to, request.data, request.bytes, nullptr, 0, &request))) {
    request.state = Request::State::Failed;
  }
}

void Domain::change(Connection& connection, Connection::State state) {
  using enum Connection::State;
  connecting_ += (state == Connecting) - (connection.state == Connecting);
  connection.state = state;
  if (state < Open) return;
  for (Request* request : std::exchange(connection.waiting, {})) start(connection, *request);
}

void Domain::end(Connection& connection, int error, std::string answer) {
  connection.error = error;
  change(connection, Connection::State::Ended);
  unread_.push_back({Event::Kind::Ended, connection.id, error, std::move(answer)});
}

size_t Domain::unsent_bytes(uint64_t id) const {
  const auto found = connections_.find(id);
  const bool is_open =
      found != connections_.end() && found->second.state == Connection::State::Open;
  return is_open ? sockets::unsent_bytes(found->second.socket) : 0;
}

int Domain::error_of(uint64_t id) const {
  const auto found = connections_.find(id);
  return found == connections_.end() ? 0 : found->second.error;
}

bool Domain::has(uint64_t id) const {
  const auto found = connections_.find(id);
  return found != connections_.end() && found->second.state != Connection::State::Awaited;
}

void Domain::close(uint64_t id) {
  const auto found = connections_.find(id);
  if (found == connections_.end()) return;
  Connection& connection = found->second;
  change(connection, Connection::State::Ended);
  if (connection.endpoint) {
    collect_events();  // while their endpoint's address can mean no other
    by_endpoint_.erase(&connection.endpoint->fid);
    {
      const auto lock = sockets::hold_forks();
      sockets::discard_input(connection.socket);
      sockets::release(connection.socket);
      close_object(connection.endpoint);
    }
    progress();  // the queue still points at its requests
    collect_events();
  }
  connections_.erase(found);
}

void Domain::close_range(uint64_t first, uint64_t end) {
  for (auto it = connections_.lower_bound(first); it != connections_.end() && it->first < end;) {
    close(it++->first);
  }
}

void Domain::refuse_calls(fid_pep* listener) {
  collect_events();
  std::erase_if(calls_, [&](const auto& entry) {
    if (entry.first.listener == listener) entry.first.reject("");
    return entry.first.listener == listener;
  });
}

void Domain::progress() {
  constexpr ssize_t kAtOnce = 16;
  for (ssize_t count = kAtOnce; count == kAtOnce || count == -kEavail;) {
    fi_cq_entry entries[kAtOnce];
    count = completions_->ops->read(completions_, entries, kAtOnce);
    for (ssize_t at = 0; at < count; ++at) {
      static_cast<Request*>(entries[at].op_context)
          ->state.store(Request::State::Done, std::memory_order_release);
    }
    if (count != -kEavail) continue;
    fi_cq_err_entry error{};
    if (completions_->ops->readerr(completions_, &error, 0) <= 0) return;
    if (error.op_context) static_cast<Request*>(error.op_context)->state = Request::State::Failed;
  }
}

void Domain::collect_events() {
  using enum Connection::State;
  for (;;) {
    fi_eq_cm_entry entry;
    fi_eq_err_entry error{};
    uint32_t kind = 0;
    const ssize_t bytes = events_->ops->read(events_, &kind, &entry, sizeof(entry), 0);
    std::string data;
    if (bytes == -kEavail && events_->ops->readerr(events_, &error, 0) > 0) {
      entry.fid = error.fid, kind = kShutdown;
      if (error.err_data) data.assign(static_cast<char*>(error.err_data), error.err_data_size);
    } else if (bytes > 0) {
      data.assign(entry.data, bytes - offsetof(fi_eq_cm_entry, data));
    } else {
      return;
    }
    if (kind == kConnreq) {
      calls_.emplace_back(Call{provider_->own(entry.info), reinterpret_cast<fid_pep*>(entry.fid)},
                          data);
    } else if (const auto found = by_endpoint_.find(entry.fid); found != by_endpoint_.end()) {
      Connection& connection = connections_.at(found->second);
      if (connection.state == Ended) continue;
      if (kind != kConnected) {
        end(connection,
            connection.state != Connecting ? 0
            : error.err                    ? error.err
                                           : ECONNRESET,
            data);
        continue;
      }
      unread_.push_back({Event::Kind::Connected, connection.id, 0, data});
      if (watches_links_) sockets::watch_link(connection.socket);  // the provider has undone it
      change(connection, Made);
    }
  }
}

void Domain::read_events(std::vector<Event>& events,
                         const std::function<uint64_t(Call)>& take_call) {
  progress();  // first, or libfabric 1.17 misses a connection's end
  collect_events();
  for (auto& [call, greeting] : std::exchange(calls_, {})) {
    events.push_back({Event::Kind::Call, take_call(std::move(call)), 0, greeting});
  }
  for (Event& event : std::exchange(unread_, {})) events.push_back(std::move(event));
}

bool Domain::may_sleep(bool for_events) {
  fid* queues[] = {&completions_->fid, &events_->fid};
  fid_fabric* const fabric = provider_->fabric();
  return !(for_events && (!unread_.empty() || !calls_.empty())) &&
         fabric->ops->trywait(fabric, queues, 1 + for_events) == 0;
}

}  // namespace distops::net
