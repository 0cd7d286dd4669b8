#include "comm/adapter.h"

#include <thread>

#include "python/engine.h"
#include "shm/transport.h"
#include "transport/futex.h"

namespace distops::python {
namespace {

nb::list counts_of(std::span<const Piece> pieces) {
  nb::list counts;
  for (const Piece& piece : pieces) counts.append(piece.bytes);
  return counts;
}

// For a rank that has no peer, as an engine's may be. A child of a rank has one that refuses all.
class Alone : public Transport {
 public:
  explicit Alone(bool is_usable) : is_usable_(is_usable) {}

  Status allreduce(Exchange& exchange, Caller& caller) override { return copy(exchange, caller); }
  Status scan(Exchange& exchange, Caller& caller) override { return copy(exchange, caller); }
  Status reduce_scatter(Exchange& it, Caller& caller) override { return copy(it, caller); }
  Status allgather(Exchange& exchange, Caller& caller) override { return copy(exchange, caller); }
  Status alltoall(Exchange& exchange, Caller& caller) override { return copy(exchange, caller); }
  // The matcher delivers a rank's messages to itself.
  Progress try_send(int, const Envelope&, const Piece&, bool, Caller&) override { return {}; }
  Progress probe(int, Envelope&, Caller&) override { return {}; }
  Progress try_recv(int, const Piece&, Caller&) override { return {}; }
  void wait(FunctionRef<bool()> ready, bool, Caller& caller) override {
    caller.before_long_work();
    if (!ready()) std::this_thread::sleep_for(kTick / 20);
  }
  bool enter(const CallName&, bool) override { return is_usable_; }
  bool may_have_messages() override { return false; }

 private:
  static Status copy(Exchange& exchange, Caller& caller) {
    if (exchange.meanwhile) exchange.meanwhile();
    const Status status = exchange.verdict({nullptr, 0, 0, exchange.header}, 1);
    if (status != Status::Ok || exchange.exclusive) return status;
    if (exchange.header.bytes > kLongWorkBytes) caller.before_long_work();
    exchange.targets[0].fill_from(exchange.sources[0]);
    return status;
  }

  const bool is_usable_;
};

}  // namespace

std::shared_ptr<Transport> native_transport(nb::handle transport) {
  static Name channel_of("channel"), network_of("network"), is_usable("is_usable");
  if (const nb::object channel = channel_of.of(transport); !channel.is_none()) {
    return std::make_shared<shm::SharedMemory>(nb::cast<shm::Channel&>(channel));
  }
  if (const nb::object network = network_of.of(transport); !network.is_none()) {
    return {std::shared_ptr<void>(), &as_network(network)};
  }
  return std::make_shared<Alone>(nb::cast<bool>(is_usable.of(transport)));
}

void call_engine(nb::handle engine, Collective collective, const Exchange& exchange, nb::handle src,
                 nb::handle dst) {
  static Name allreduce("allreduce"), scan("scan"), reduce_scatter("reduce_scatter"),
      allgather("allgather"), alltoall("alltoall");
  const auto rank_or_none = [](int rank) { return rank < 0 ? nb::none() : nb::cast(rank); };
  switch (collective) {
    case Collective::Allreduce:
      allreduce(engine, src, dst, operation_for(exchange.op));
      break;
    case Collective::Scan:
      scan(engine, src, dst, operation_for(exchange.op), exchange.exclusive);
      break;
    case Collective::ReduceScatter:
      reduce_scatter(engine, src, dst, operation_for(exchange.op), counts_of(exchange.sources));
      break;
    case Collective::Allgather:
      allgather(engine, src, dst, counts_of(exchange.targets), rank_or_none(exchange.sender),
                rank_or_none(exchange.receiver));
      break;
    case Collective::Alltoall:
      alltoall(engine, src, counts_of(exchange.sources), dst, counts_of(exchange.targets));
  }
}

nb::handle operation_for(ReduceOp op) {
  static Imported by_number("distops.enums", "REDUCTIONS");
  return PyTuple_GET_ITEM(by_number.get().ptr(), static_cast<int>(op));
}

}  // namespace distops::python
