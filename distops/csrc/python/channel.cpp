// Shared memory as transport/shm/ sees it: joining, failures, and an Engine on contiguous arrays.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "float_mode.h"
#include "python/engine.h"
#include "shm/transport.h"

namespace distops::python {

using namespace shm;

void bind_channel(nb::module_& module) {
  module.def("thresholds", thresholds);
  module.attr("STREAM_BYTES") = stream_bytes();
  module.def("digest",
             [](nb::bytes text) { return Signature().add({text.c_str(), text.size()}).value(); });
  module.def("use_pair_algorithms", [](bool uses) { uses_pair_algorithms = uses; });
  module.def("segment_bytes", Arena::bytes);

  // For arithmetic that NumPy does.
  struct FloatModeScope {
    std::optional<StandardFloatMode> mode;
  };
  nb::class_<FloatModeScope>(module, "StandardFloatMode")
      .def(nb::init<>())
      .def("__enter__", [](FloatModeScope& scope) { scope.mode.emplace(); })
      .def("__exit__", [](FloatModeScope& scope, nb::args) { scope.mode.reset(); });

  nb::enum_<Fault>(module, "Fault")
      .value("LOST", Fault::Lost)
      .value("TIMEOUT", Fault::Timeout)
      .value("ABANDONED", Fault::Abandoned)
      .value("ABORTED", Fault::Aborted)
      .value("DEADLOCK", Fault::Deadlock);
  nb::enum_<Presence>(module, "Presence")
      .value("EXPECTED", Presence::Expected)
      .value("ATTACHED", Presence::Attached)
      .value("CLOSED", Presence::Closed)
      .value("DEAD", Presence::Dead)
      .value("SHRINKING", Presence::Shrinking);
  nb::class_<Failure>(module, "Failure")
      .def_ro("fault", &Failure::fault)
      .def_ro("witness", &Failure::witness)
      .def_ro("waited", &Failure::waited)
      .def_ro("culprits", &Failure::culprits)
      .def_prop_ro("report",
                   [](const Failure& it) { return nb::bytes(it.report.data(), it.report.size()); });

  nb::class_<Activity>(module, "Activity")
      .def_ro("call", &Activity::call)
      .def_ro("seconds_ago", &Activity::seconds_ago);

  nb::class_<Channel> type(module, "Channel");
  type.def_static("of_all",
                  [](int fd, int rank, int size) {
                    return or_os_error([&] { return Channel::of_all(fd, rank, size); });
                  })
      .def("group",
           [](const Channel& channel, const std::vector<int>& members, uint64_t key) {
             return or_os_error([&] {
               PythonCaller caller;
               return channel.group(members, key, caller);
             });
           })
      .def("absent",
           [](Channel& channel) {
             PythonCaller caller;
             return channel.absent(caller);
           })
      .def_prop_ro("rank", &Channel::rank)
      .def_prop_ro("size", &Channel::size)
      .def_rw("timeout", &Channel::timeout)
      .def_rw("oversubscribed", &Channel::oversubscribed)
      .def("usable", &Channel::usable)
      .def(
          "fail",
          [](Channel& channel, Fault fault, const std::vector<int>& culprits, nb::bytes report) {
            channel.fail(fault, culprits, {report.c_str(), report.size()});
          },
          nb::arg(), nb::arg(), nb::arg() = nb::bytes(""))
      .def("failure", &Channel::failure)
      .def("presence", &Channel::presence)
      .def("inherited_by_fork", &Channel::inherited_by_fork)
      .def("enter",
           [](Channel& channel, const std::string& call) {
             CallName name{};
             call.copy(name.data(), name.size());
             channel.enter(name);
           })
      .def("activity", &Channel::activity)
      .def("steps", &Channel::steps)
      .def("answer_round", &Channel::answer_round)
      .def("round", &Channel::round)
      .def("close", &Channel::close);
  bind_engine(type, [](Channel& channel, auto use) {
    SharedMemory transport(channel);
    return use(transport);
  });
}

}  // namespace distops::python
