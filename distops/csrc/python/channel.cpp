// The general route: transport/shm.py calls these with checked, contiguous arrays. Each returns
// whether the ranks agreed, or None if the channel is broken.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "float_mode.h"
#include "python/caller.h"
#include "python/pieces.h"
#include "shm/direct.h"
#include "shm/move.h"
#include "shm/reductions.h"
#include "shm/tuning.h"

namespace distops::python {
namespace {

using namespace shm;
using Verdict = std::optional<bool>;
using Counts = std::vector<size_t>;

uint64_t hashed(const nb::bytes& text) {
  Signature signature;
  signature.add(text.size());
  for (size_t at = 0; at < text.size(); at += 8) {
    uint64_t word = 0;
    std::memcpy(&word, text.c_str() + at, std::min<size_t>(8, text.size() - at));
    signature.add(word);
  }
  return signature.on(Route::General);
}

// None is cut into empty pieces.
std::vector<Piece> cut(nb::handle array, const Counts& counts) {
  std::vector<Piece> pieces(counts.size());
  if (array.is_none()) return pieces;
  const Piece whole = bytes_of(array);
  size_t at = 0;
  for (size_t i = 0; i < counts.size(); at += counts[i++]) pieces[i] = {whole.data + at, counts[i]};
  if (at != whole.bytes) throw std::logic_error("the transport's counts do not fit its array");
  return pieces;
}

Folding folding(const nb::bytes& signature, nb::handle src, nb::handle dst, int dtype, int op) {
  const Fold fold = loops().find_fold(static_cast<DType>(dtype), static_cast<ReduceOp>(op));
  if (!fold) throw std::logic_error("the transport was given an undefined reduction");
  const Piece input = bytes_of(src);
  return {hashed(signature), fold, input.data, bytes_of(dst).data, input.bytes};
}

template <class Pump>
Verdict run(Channel& channel, Pump pump) {
  PythonCaller caller;
  Status status;
  do {
    status = channel.usable() ? pump(caller) : Status::Broken;
  } while (status == Status::MetExpress);
  if (caller.settle(status) == Status::Broken) return std::nullopt;
  return status == Status::Ok;
}

Verdict move(Channel& channel, const nb::bytes& text, std::span<const Piece> outgoing,
             std::span<const Piece> incoming) {
  const uint64_t signature = hashed(text);
  return run(channel, [&](Caller& caller) {
    if (outgoing.size() == 1) {
      if (const auto outcome = direct::pull(channel, caller, {signature, outgoing[0]}, incoming))
        return *outcome;
    }
    Move move(channel, caller, outgoing);
    const Status status = move.begin(signature);
    return status == Status::Ok ? move.finish(incoming) : status;
  });
}

// Appends every rank's note to `notes`.
Verdict agree(Channel& channel, const nb::bytes& text, const nb::bytes& note, nb::list notes) {
  const uint64_t signature = hashed(text);
  const Piece outgoing{const_cast<char*>(note.c_str()), note.size()};
  return run(channel, [&](PythonCaller& caller) {
    Move move(channel, caller, {&outgoing, 1});
    if (Status status = move.begin(signature); status != Status::Ok) return status;
    caller.hold_gil();
    std::vector<Piece> incoming;
    for (int rank = 0; rank < channel.size(); ++rank) {
      const size_t bytes = channel.posted(rank).claim.extent;
      const nb::object room = nb::steal(PyBytes_FromStringAndSize(nullptr, bytes));
      if (!room.is_valid()) throw nb::python_error();
      notes.append(room);
      incoming.push_back({PyBytes_AS_STRING(room.ptr()), bytes});
    }
    return move.finish(incoming);
  });
}

// The rank fold alone, for transports that bring the ranks' data here by other means.
void fold(const std::vector<nb::handle>& arrays, nb::handle dst, int dtype, int op) {
  const Folding call = folding(nb::bytes(""), dst, dst, dtype, op);
  std::vector<const char*> sources;
  for (nb::handle array : arrays) {
    const Piece source = bytes_of(array);
    if (source.bytes != call.bytes) throw std::logic_error("the fold's arrays differ in size");
    sources.push_back(source.data);
  }
  PythonCaller caller;
  if (call.bytes > kLongWorkBytes) caller.before_long_work();
  StandardFloatMode mode;
  call.fold(sources.data(), static_cast<int>(sources.size()), call.dst, nullptr, call.bytes);
}

// How many steps `rank` has posted. One that is ahead of this rank waits for it.
uint64_t steps(const Channel& channel, int rank) {
  const Segment& segment = channel.segment();
  return std::max(segment.slot(rank, 0).step.load(), segment.slot(rank, 1).step.load());
}

}  // namespace

void bind_channel(nb::module_& module) {
  const auto optional = nb::arg().none();
  module.def("thresholds", thresholds);
  module.attr("STREAM_BYTES") = stream_bytes();
  module.def("fold", fold);
  module.def("digest", hashed);
  module.def("segment_bytes", Segment::bytes);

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
      .value("ABORTED", Fault::Aborted);
  nb::enum_<Presence>(module, "Presence")
      .value("EXPECTED", Presence::Expected)
      .value("ATTACHED", Presence::Attached)
      .value("CLOSED", Presence::Closed)
      .value("DEAD", Presence::Dead);
  nb::class_<Failure>(module, "Failure")
      .def_ro("fault", &Failure::fault)
      .def_ro("witness", &Failure::witness)
      .def_ro("waited", &Failure::waited)
      .def_ro("culprits", &Failure::culprits);

  nb::class_<Activity>(module, "Activity")
      .def_ro("call", &Activity::call)
      .def_ro("seconds_ago", &Activity::seconds_ago);

  nb::class_<Channel>(module, "Channel")
      .def(nb::init<int, int, int>())
      .def_rw("timeout", &Channel::timeout)
      .def_rw("crowded", &Channel::crowded)
      .def("usable", &Channel::usable)
      .def("fail", &Channel::fail)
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
      .def("steps", steps)
      .def("answer_roll_call", &Channel::answer_roll_call)
      .def("roll_call", &Channel::roll_call)
      .def("close", &Channel::close)
      .def("agree", agree)
      .def("allreduce",
           [](Channel& channel, const nb::bytes& signature, nb::handle src, nb::handle dst,
              int dtype, int op) {
             const Folding call = folding(signature, src, dst, dtype, op);
             return run(channel, [&](Caller& caller) { return allreduce(channel, caller, call); });
           })
      .def("scan",
           [](Channel& channel, const nb::bytes& signature, nb::handle src, nb::handle dst,
              int dtype, int op, int ranks) {
             const Folding call = folding(signature, src, dst, dtype, op);
             return run(channel,
                        [&](Caller& caller) { return scan(channel, caller, call, ranks); });
           })
      .def("reduce_scatter",
           [](Channel& channel, const nb::bytes& signature, nb::handle src, nb::handle dst,
              int dtype, int op, const Counts& counts) {
             const Folding call = folding(signature, src, dst, dtype, op);
             Counts bounds{0};
             for (size_t count : counts) bounds.push_back(bounds.back() + count);
             return run(channel, [&](Caller& caller) {
               return reduce_scatter(channel, caller, call, bounds);
             });
           })
      .def(
          "allgather",
          [](Channel& channel, const nb::bytes& signature, nb::handle src, nb::handle dst,
             const Counts& counts) {
            const Piece outgoing = bytes_of(src);
            return move(channel, signature, {&outgoing, 1}, cut(dst, counts));
          },
          nb::arg(), optional, optional, nb::arg())
      .def(
          "alltoall",
          [](Channel& channel, const nb::bytes& signature, nb::handle src, const Counts& sent,
             nb::handle dst, const Counts& received) {
            return move(channel, signature, cut(src, sent), cut(dst, received));
          },
          nb::arg(), optional, nb::arg(), nb::arg(), nb::arg());
}

}  // namespace distops::python
