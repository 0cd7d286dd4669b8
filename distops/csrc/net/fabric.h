// A process's connections to the others of its job. transport/fabric/ decides whom to call and whom
// to let in, in a thread that `wait`s here.
//
// Control messages and data have a domain each. So that thread always reads the first, and no data
// wakes it.
#pragma once

#include "net/domain.h"
#include "shm/liveness.h"

namespace distops::net {

class Fabric {
 public:
  Fabric(const std::string& library, const std::string& ip);
  ~Fabric();

  // Returns the port, which with 0 the provider chooses.
  int listen(const std::string& ip, int port);
  void stop_listening(int port);

  // Transfers have a connection each way. A send to a rank that has gone ends its connection, which
  // would otherwise lose what that rank had sent.
  enum class Route { Collectives, Incoming, Outgoing };

  // The caller numbers connections. One for data has the number that `data_connection` gives.
  static uint64_t data_connection(uint32_t wire, int peer, Route route) {
    return kIsData | uint64_t{wire} << 31 | uint64_t(peer) << 2 | static_cast<int>(route);
  }
  static std::tuple<uint32_t, int, int> describe(uint64_t id) {
    return {uint32_t(id >> 31), int(id >> 2 & ~0u >> 3), int(id & 3)};
  }
  void connect(uint64_t id, const std::string& ip, int port, const std::string& greeting);
  void accept(uint64_t call, uint64_t id, const std::string& answer);
  void reject(uint64_t call, const std::string& answer);
  // A connection carries nothing until its other end has been found to know the token.
  void trust(uint64_t id);
  void drop(uint64_t id);
  // A control message, of any length. It leaves once the connection is made.
  void send(uint64_t id, const std::string& message);
  bool has_unsent();

  // Returns what has happened, or nothing once it is closed. Earlier calls must have been answered.
  // An event of kind Wanted says that a wire has something to send on a connection that it lacks.
  std::vector<Event> wait();
  // From then on nothing moves, and all requests fail.
  void close();
  bool is_usable() const { return !is_closed_ && generation_ == shm::fork_generation; }

 private:
  friend class FabricWire;
  static constexpr uint64_t kIsData = uint64_t{1} << 63;
  struct Stream;
  struct Listener {
    ofi::fid_pep* endpoint;
    Address address;
    int socket;
  };

  Domain& domain_of(uint64_t id) { return id & kIsData ? *data_ : *control_; }
  void wake();
  void open_stream(uint64_t id);
  void move_messages(uint64_t id, Stream& stream);
  void send_more(uint64_t id, Stream& stream);
  void read_control(std::vector<Event>& events);
  void dismiss_strangers();
  void close_listener(Listener& listener);

  const unsigned generation_ = shm::fork_generation;
  std::atomic<bool> is_closed_ = false;
  std::shared_ptr<Provider> provider_;
  std::unique_ptr<Domain> control_, data_;
  int bell_ = -1;
  // The control's mutex guards these.
  std::vector<Listener> listeners_;
  std::map<uint64_t, std::unique_ptr<Stream>> streams_;
  std::map<uint64_t, Domain::Call> calls_;
  std::vector<Event> inbox_;
  uint64_t last_call_ = 0;
  size_t strangers_ = 0, wakings_ = 0;
  double swept_at_ = 0;
  // The data's guards this.
  std::vector<uint64_t> wanted_;
};

class FabricWire final : public Wire {
 public:
  FabricWire(std::shared_ptr<Fabric> fabric, uint32_t number, int size);
  ~FabricWire() override { close(); }

  void post(Request& request) override;
  bool test(Request& request) override;
  void abandon(Request& request, Keeper) override;
  bool has_heard_from(int peer) override;
  bool has_sent_all(int peer) override { return !has_unsent(peer, Fabric::Route::Outgoing); }
  void close() override;
  void sleep(Clock::duration most) override;

 private:
  enum class Use : uint8_t { None, Wanted, Closed };

  static Fabric::Route route_of(const Request& request) {
    using enum Fabric::Route;
    return request.lane == Lane::Collectives ? Collectives : request.is_send ? Outgoing : Incoming;
  }
  uint64_t connection_of(int peer, Fabric::Route route) const {
    return Fabric::data_connection(number_, peer, route);
  }
  uint64_t connection_of(const Request& it) const { return connection_of(it.peer, route_of(it)); }
  Use& use_of(const Request& it) { return uses_[it.peer][static_cast<int>(route_of(it))]; }
  bool has_unsent(int peer, Fabric::Route route);

  const std::shared_ptr<Fabric> fabric_;
  Domain& domain_;
  const uint32_t number_;
  std::vector<std::array<Use, 3>> uses_;  // the domain's mutex guards it
};

}  // namespace distops::net
