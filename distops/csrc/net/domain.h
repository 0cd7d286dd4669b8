// Connections on libfabric's tcp provider, with the queues that tell of them. It makes progress
// only inside these calls, and takes one thread at a time: hold `mutex` for all but `descriptors`.
#pragma once

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <vector>

#include "net/ofi.h"
#include "net/sockets.h"
#include "net/wire.h"

namespace distops::net {

// The library, and its fabric for one local address.
class Provider {
 public:
  using Info = std::unique_ptr<ofi::fi_info, void (*)(ofi::fi_info*)>;

  Provider(const std::string& library, const std::string& ip);
  ~Provider();

  Info info_for(const std::string& ip, int port) const;
  Info own_info() const { return info_for(ip_, 0); }
  Info own(ofi::fi_info* info) const { return {info, free_}; }
  // Throws std::system_error if it is an error of libfabric's.
  void check(ssize_t code, const char* what) const;
  ofi::fid_fabric* fabric() const { return fabric_; }

 private:
  int (*get_info_)(uint32_t, const char*, const char*, uint64_t, ofi::fi_info*, ofi::fi_info**);
  ofi::fi_info* (*duplicate_)(const ofi::fi_info*);
  void (*free_)(ofi::fi_info*);
  const char* (*error_text_)(int);
  const std::string ip_;
  ofi::fid_fabric* fabric_ = nullptr;
};

// What happens to connections, and the messages of those that carry control messages.
struct Event {
  enum class Kind { Call, Connected, Ended, Message, Wanted };
  Kind kind;
  uint64_t connection;
  int error;  // of an end, which is 0 if the connection had been made
  std::string data;
};

class Domain {
 public:
  // One that has come to a listener, and has not been answered.
  struct Call {
    Provider::Info info;
    ofi::fid_pep* listener;

    void reject(const std::string& answer) const {
      listener->cm->reject(listener, info->handle, answer.data(), answer.size());
    }
  };

  // `watches_links` is for connections that are always read.
  Domain(std::shared_ptr<Provider> provider, bool watches_links);
  ~Domain();

  // Requests may be posted for a connection before it is made. They start once it is `open`ed.
  void connect(uint64_t id, const Address& to, const std::string& greeting);
  void accept(uint64_t id, Call& call, const std::string& answer);
  void open(uint64_t id);
  void post(uint64_t id, Request& request);
  // Its unfinished requests fail, and their memory is free.
  void close(uint64_t id);
  void close_range(uint64_t first, uint64_t end);
  void close_all() { close_range(0, UINT64_MAX); }
  void refuse_calls(ofi::fid_pep* listener);
  bool has(uint64_t id) const;
  size_t unsent_bytes(uint64_t id) const;
  // Why it could not be made, or 0.
  int error_of(uint64_t id) const;
  bool is_connecting() const { return connecting_ > 0; }

  void progress();
  void read_events(std::vector<Event>& events, const std::function<uint64_t(Call)>& take_call);
  // Whether it is safe to sleep on the descriptors, of the completions and of the events.
  bool may_sleep(bool for_events);
  std::array<int, 2> descriptors() const { return descriptors_; }
  ofi::fid_eq* event_queue() const { return events_; }

  std::mutex mutex;

 private:
  struct Connection {
    enum class State { Awaited, Connecting, Made, Open, Ended };
    uint64_t id = 0;
    State state = State::Awaited;
    ofi::fid_ep* endpoint = nullptr;
    int socket = -1, error = 0;
    std::vector<Request*> waiting;
  };

  void make_endpoint(Connection& connection, ofi::fi_info* info);
  void adopt_socket(Connection& connection, const Address& peer, bool is_calling);
  void end(Connection& connection, int error, std::string answer = "");
  void start(Connection& connection, Request& request);
  void change(Connection& connection, Connection::State state);
  void collect_events();
  void release();

  const std::shared_ptr<Provider> provider_;
  const Provider::Info info_;
  const bool watches_links_;
  ofi::fid_domain* domain_ = nullptr;
  ofi::fid_eq* events_ = nullptr;
  ofi::fid_cq* completions_ = nullptr;
  std::array<int, 2> descriptors_{};
  std::map<uint64_t, Connection> connections_;
  std::map<const ofi::fid*, uint64_t> by_endpoint_;
  int connecting_ = 0;
  std::vector<Event> unread_;
  std::vector<std::pair<Call, std::string>> calls_;  // each with its greeting
};

template <class Object>
void close_object(Object*& object) {
  if (object) object->fid.ops->close(&object->fid);
  object = nullptr;
}

}  // namespace distops::net
