// The transport of several hosts and its two engines, as transport/hosts/ sees them.

#include "net/network.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "comm/python.h"
#include "net/fabric.h"
#include "net/mpi_wire.h"
#include "python/caller.h"
#include "python/engine.h"

namespace distops::python {
namespace {

using namespace net;
using NoGil = nb::call_guard<nb::gil_scoped_release>;

// Every caller of a network is one.
void hold_gil(Caller& caller) { static_cast<PythonCaller&>(caller).hold_gil(); }

// Takes over a reference, which may be dropped without the GIL.
std::shared_ptr<char> holding(PyObject* object, char* memory = nullptr) {
  return {memory, [object](char*) {
            const nb::gil_scoped_acquire gil;
            Py_DECREF(object);
          }};
}

class HostNetwork final : public Network {
 public:
  // `look` is called with the seconds that a collective has waited.
  HostNetwork(std::shared_ptr<Wire> wire, int rank, std::vector<int> hosts, nb::object local,
              bool in_rank_order, int few_hosts, nb::object look)
      : Network(std::move(wire), rank, std::move(hosts),
                local.is_none() ? nullptr : nb::cast<shm::Channel*>(local), in_rank_order,
                few_hosts),
        local_(std::move(local)),
        look_(std::move(look)) {}

  // With an owner, MPI may fill it directly.
  Block allocate(size_t bytes, Caller& caller) override {
    Block block = Transport::allocate(bytes, caller);
    if (wire().is_our_own || bytes <= kEagerBytes) return block;
    hold_gil(caller);
    PyObject* const keeper = keeper_of(block.memory).release().ptr();
    block.piece.owner = keeper;
    block.memory = holding(keeper, block.piece.data);
    return block;
  }

 private:
  bool keeps_waiting(Caller& caller, double waited) override {
    hold_gil(caller);
    bool has_raised = false;
    try {
      check_signals();
      invoke(look_, nb::float_(waited));
    } catch (...) {
      has_raised = true;
      restore(caught());
    }
    caller.before_long_work();
    return !has_raised;
  }

  Keeper keep(void* owner, Caller& caller) override {
    if (wire().is_our_own) return {};
    hold_gil(caller);
    return holding(Py_NewRef(static_cast<PyObject*>(owner)));
  }

  const nb::object local_, look_;
};

std::string text(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

void bind_fabric(nb::module_& module) {
  nb::enum_<Event::Kind>(module, "FabricEvent")
      .value("CALL", Event::Kind::Call)
      .value("CONNECTED", Event::Kind::Connected)
      .value("ENDED", Event::Kind::Ended)
      .value("MESSAGE", Event::Kind::Message)
      .value("WANTED", Event::Kind::Wanted);
  // The fabric's locks are held only briefly, and never by a thread that wants the GIL.
  nb::class_<Fabric>(module, "Fabric")
      .def(nb::new_([](const std::string& library, const std::string& ip) {
        return or_os_error([&] { return std::make_shared<Fabric>(library, ip); });
      }))
      .def("listen", [](Fabric& it, const std::string& ip,
                        int port) { return or_os_error([&] { return it.listen(ip, port); }); })
      .def("stop_listening", &Fabric::stop_listening)
      .def_static("data_connection",
                  [](uint32_t wire, int peer, int route) {
                    return Fabric::data_connection(wire, peer, static_cast<Fabric::Route>(route));
                  })
      .def_static("describe", &Fabric::describe)
      .def("connect", [](Fabric& it, uint64_t id, const std::string& ip, int port,
                         nb::bytes greeting) { it.connect(id, ip, port, text(greeting)); })
      .def("accept", [](Fabric& it, uint64_t call, uint64_t id,
                        nb::bytes answer) { it.accept(call, id, text(answer)); })
      .def("reject",
           [](Fabric& it, uint64_t call, nb::bytes answer) { it.reject(call, text(answer)); })
      .def("trust", &Fabric::trust)
      .def("drop", &Fabric::drop)
      .def("send", [](Fabric& it, uint64_t id, nb::bytes message) { it.send(id, text(message)); })
      .def("has_unsent", &Fabric::has_unsent)
      .def("wait",
           [](Fabric& it) {
             PythonCaller caller;
             caller.before_long_work();
             const std::vector<Event> events = it.wait();
             caller.hold_gil();
             nb::list all;
             for (const auto& [kind, id, error, data] : events) {
               all.append(nb::make_tuple(kind, id, error, nb::bytes(data.data(), data.size())));
             }
             return all;
           })
      .def("close", &Fabric::close)
      .def("is_usable", &Fabric::is_usable)
      .def("wire", [](std::shared_ptr<Fabric> it, uint32_t number, int size) {
        return std::shared_ptr<Wire>(std::make_shared<FabricWire>(it, number, size));
      });
}

}  // namespace

Transport& as_network(nb::handle network) { return nb::cast<HostNetwork&>(network); }

void bind_network(nb::module_& module) {
  nb::class_<Wire>(module, "Wire").def("close", &Wire::close).def("first_break", [](Wire& wire) {
    const std::optional<Wire::Break> found = wire.first_break();
    return found ? nb::make_tuple(found->peer, found->cause) : nb::object(nb::none());
  });
  bind_fabric(module);

  nb::class_<MpiTraffic>(module, "MpiTraffic")
      .def(nb::init<const std::string&, uintptr_t, uintptr_t, int>())
      .def("sent", &MpiTraffic::sent)
      .def("received", &MpiTraffic::received)
      .def("settle", &MpiTraffic::settle, NoGil())
      .def("wire", [](std::shared_ptr<MpiTraffic> traffic, int rank, std::vector<int> members,
                      std::vector<int> tags) {
        return std::shared_ptr<Wire>(std::make_shared<MpiWire>(traffic, rank, members, tags));
      });

  nb::class_<HostNetwork> network(module, "HostNetwork");
  network
      .def(nb::init<std::shared_ptr<Wire>, int, std::vector<int>, nb::object, bool, int,
                    nb::object>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg())
      .def("stop", [](HostNetwork& it) { it.stop(); })
      .def("inherited_by_fork", [](HostNetwork& it) { return it.inherited_by_fork(); })
      .def("exchanges", [](HostNetwork& it) { return it.exchanges(); })
      .def("finished", [](HostNetwork& it) { return it.finished(); })
      .def("moved_at", [](HostNetwork& it, int peer) { return it.moved_at(peer); })
      .def("set_oversubscribed", [](HostNetwork& it, bool is) { it.oversubscribed = is; })
      .def("counts", [](HostNetwork& it) {
        return nb::make_tuple(it.counts.steps, it.counts.messages, it.counts.bytes);
      });
  bind_engine(network, [](HostNetwork& it, auto use) { return use(it); });
}

}  // namespace distops::python
