// Shared memory as transport/shm/ sees it: joining, failures, and an Engine on contiguous arrays.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "float_mode.h"
#include "python/caller.h"
#include "shm/transport.h"

namespace distops::python {
namespace {

using namespace shm;
using Counts = std::vector<size_t>;

Piece bytes_of(nb::handle object) {
  auto* array = reinterpret_cast<PyArrayObject*>(object.ptr());
  if (!PyArray_Check(object.ptr()) || !PyArray_IS_C_CONTIGUOUS(array)) {
    throw std::logic_error("the transport was given something other than a contiguous array");
  }
  return {PyArray_BYTES(array), static_cast<size_t>(PyArray_NBYTES(array))};
}

// Without counts, into one piece.
std::vector<Piece> cut(nb::handle array, const std::optional<Counts>& counts) {
  const Piece whole = bytes_of(array);
  std::vector<Piece> pieces;
  size_t at = 0;
  for (size_t count : counts.value_or(Counts{whole.bytes})) {
    pieces.push_back({whole.data + std::exchange(at, at + count), count});
  }
  if (at != whole.bytes) throw std::logic_error("the transport's counts do not fit its array");
  return pieces;
}

Fold fold_for(int dtype, int op) {
  const Fold fold = loops().find_fold(static_cast<DType>(dtype), static_cast<ReduceOp>(op));
  if (!fold) throw std::logic_error("the transport was given an undefined reduction");
  return fold;
}

// The ranks have agreed on it already. Returns false if the channel is broken.
template <Status (SharedMemory::*kCollective)(Exchange&, Caller&)>
bool run(Channel& channel, nb::handle src, const std::optional<Counts>& sent, nb::handle dst,
         const std::optional<Counts>& received, std::optional<std::pair<int, int>> reduction,
         bool exclusive) {
  const std::vector<Piece> sources = cut(src, sent), targets = cut(dst, received);
  Exchange exchange{.header = {0, std::ranges::max(sources, {}, &Piece::bytes).bytes},
                    .sources = sources,
                    .targets = targets,
                    .fold = reduction ? fold_for(reduction->first, reduction->second) : nullptr,
                    .exclusive = exclusive};
  SharedMemory transport(channel);
  PythonCaller caller;
  const Status status =
      channel.usable() ? (transport.*kCollective)(exchange, caller) : Status::Broken;
  caller.hold_gil();
  if (status == Status::Interrupted) throw nb::python_error();
  if (status == Status::Disagreed) throw std::logic_error("the ranks had not agreed on a call");
  return status == Status::Ok;
}

// Python has no error of this kind.
template <class Make>
std::unique_ptr<Channel> or_os_error(Make make) {
  try {
    return make();
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrno(PyExc_OSError);
    throw nb::python_error();
  }
}

// The rank fold alone, for transports that bring the ranks' data here by other means.
void fold(const std::vector<nb::handle>& arrays, nb::handle dst, int dtype, int op) {
  const Piece call = bytes_of(dst);
  std::vector<const char*> sources;
  for (nb::handle array : arrays) {
    const Piece source = bytes_of(array);
    if (source.bytes != call.bytes) throw std::logic_error("the fold's arrays differ in size");
    sources.push_back(source.data);
  }
  PythonCaller caller;
  if (call.bytes > kLongWorkBytes) caller.before_long_work();
  StandardFloatMode mode;
  fold_for(dtype, op)(sources.data(), static_cast<int>(sources.size()), call.data, nullptr,
                      call.bytes);
}

}  // namespace

void bind_channel(nb::module_& module) {
  module.def("thresholds", thresholds);
  module.attr("STREAM_BYTES") = stream_bytes();
  module.def("fold", fold);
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

  nb::class_<Channel>(module, "Channel")
      .def_static("of_all",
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
      .def("close", &Channel::close)
      .def("allreduce", run<&SharedMemory::allreduce>)
      .def("scan", run<&SharedMemory::scan>)
      .def("reduce_scatter", run<&SharedMemory::reduce_scatter>)
      .def("allgather", run<&SharedMemory::allgather>)
      .def("alltoall", run<&SharedMemory::alltoall>);
}

}  // namespace distops::python
