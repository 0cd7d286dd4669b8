// The express route: whole collectives straight from the user's arguments, because a microsecond
// of Python would cost more than a small one. It knows only the common case. In any other, and on
// any disagreement or failure, it returns NotImplemented with nothing written, and the general
// route makes the call again or writes the error.

#include "python/express.h"

#include <algorithm>
#include <map>

#include "python/caller.h"
#include "python/enums.h"
#include "python/express_nest.h"
#include "python/ndarray.h"
#include "python/result_memory.h"
#include "shm/direct.h"
#include "shm/move.h"
#include "shm/reductions.h"
#include "shm/tuning.h"

namespace distops::python {
namespace {

using namespace shm;

// Keeps a second thread out of a communicator's collectives. The GIL guards it.
struct Gate {
  bool held = false;
  // While submitted collectives are queued, the thread that runs them. Otherwise 0.
  unsigned long reserved_for = 0;

  bool enter() {
    if (reserved_for && reserved_for != PyThread_get_thread_ident()) return false;
    return !std::exchange(held, true);
  }
  void leave() { held = false; }
};

enum class Call {
  Barrier,
  Allreduce,
  AllreduceInt,
  AllreduceNest,
  Reduce,
  ReduceScatter,
  Scan,
  Allgather,
  Gather,
  Broadcast,
  Scatter,
  Alltoall
};

constexpr CallName kCallNames[] = {{"barrier"}, {"allreduce"},      {"allreduce"}, {"allreduce"},
                                   {"reduce"},  {"reduce_scatter"}, {"scan"},      {"allgather"},
                                   {"gather"},  {"broadcast"},      {"scatter"},   {"alltoall"}};

Signature layout_of(DType dtype, Shape shape) {
  Signature signature;
  signature.add(static_cast<uint64_t>(dtype)).add(shape.size());
  for (npy_intp length : shape) signature.add(length);
  return signature;
}

uint64_t sign(Signature layout, Call call, int op = 0, int detail = 0) {
  return layout.add(static_cast<uint64_t>(call)).add(op).add(detail).on(Route::Express);
}

uint64_t sign(const Plain& x, Call call, int op = 0, int detail = 0) {
  return sign(layout_of(x.dtype, x.shape), call, op, detail);
}

bool is_zero(nb::handle object) { return int_below(object, 1).has_value(); }

// A shape made of a first length and the lengths after it.
class Rows {
 public:
  Rows(npy_intp rows, Shape rest) : ndim_(rest.size() + 1) {
    lengths_[0] = rows;
    std::ranges::copy(rest, lengths_ + 1);
  }
  operator Shape() const { return {lengths_, ndim_}; }

 private:
  size_t ndim_;
  npy_intp lengths_[NPY_MAXDIMS + 1];
};

struct Result {
  nb::object object;
  char* data;
};

// Returns `out`, or a new array for None. `out` may overlap `x` only by starting at `in_place`.
std::optional<Result> result_for(const Plain& x, Shape shape, nb::handle out,
                                 const char* in_place) {
  if (out.is_none()) {
    nb::object fresh = new_result(x.descr, shape);
    if (!fresh.is_valid()) {
      PyErr_Clear();
      return std::nullopt;
    }
    char* const data = PyArray_BYTES(reinterpret_cast<PyArrayObject*>(fresh.ptr()));
    return Result{std::move(fresh), data};
  }
  const std::optional<Plain> given = Plain::writable(out);
  if (!given || given->dtype != x.dtype || !std::ranges::equal(given->shape, shape) ||
      (given->overlaps(x) && given->data != in_place)) {
    return std::nullopt;
  }
  return Result{nb::borrow(out), given->data};
}

// What a root tells the ranks that have to allocate its result.
struct Description {
  int type_number, ndim;
  npy_intp shape[NPY_MAXDIMS];
};
static_assert(sizeof(Description) <= sizeof(Slot::description));

class Express {
 public:
  Express(Channel& channel, Gate& gate, nb::dict ops)
      : channel_(channel),
        gate_(gate),
        ops_(ops),
        me_(channel.rank()),
        size_(channel.size()),
        outgoing_(size_),
        incoming_(size_),
        bounds_(size_ + 1) {}

  nb::object barrier() {
    return run(Call::Barrier, nb::none(), [&](Caller& caller) {
      return channel_.agree({sign(Signature(), Call::Barrier), 0, 0}, caller);
    });
  }

  nb::object allreduce(nb::handle object, nb::handle op, nb::handle out) {
    const std::optional<Reducible> x = reducible(object, op);
    if (!x && Nest::is_container(object)) return allreduce_nest(object, op, out);
    if (!x) return out.is_none() ? allreduce_number(object, op) : declined();
    if (out.is_none() && x->bytes <= LateResult::kMostBytes) return allreduce_small(*x);
    const std::optional<Result> result = result_for(*x, x->shape, out, x->data);
    if (!result) return declined();
    return run(Call::Allreduce, result->object, [&](Caller& caller) {
      return shm::allreduce(channel_, caller, x->into(result->data, Call::Allreduce));
    });
  }

  nb::object scan(nb::handle object, nb::handle op, nb::handle exclusive, nb::handle out) {
    const std::optional<Reducible> x = reducible(object, op);
    if (!x || x->op == ReduceOp::Avg || !exclusive.is(Py_False)) return declined();
    const std::optional<Result> result = result_for(*x, x->shape, out, x->data);
    if (!result) return declined();
    return run(Call::Scan, result->object, [&](Caller& caller) {
      return shm::scan(channel_, caller, x->into(result->data, Call::Scan), me_ + 1);
    });
  }

  nb::object reduce(nb::handle object, nb::handle op, nb::handle root_object, nb::handle out) {
    const std::optional<Reducible> x = reducible(object, op);
    const std::optional<int> root = int_below(root_object, size_);
    if (!x || !root) return declined();
    const std::optional<Result> result =
        *root == me_ ? result_for(*x, x->shape, out, x->data) : nothing();
    if (!result) return declined();
    return run(Call::Reduce, result->object, [&](Caller& caller) {
      for (int rank = 0; rank <= size_; ++rank) bounds_[rank] = rank > *root ? x->bytes : 0;
      return shm::reduce_scatter(channel_, caller, x->into(result->data, Call::Reduce, *root),
                                 bounds_);
    });
  }

  nb::object reduce_scatter(nb::handle object, nb::handle op, nb::handle axis, nb::handle counts,
                            nb::handle out) {
    const std::optional<Reducible> x = reducible(object, op);
    if (!x || !is_zero(axis) || !counts.is_none() || !splits_evenly(*x)) return declined();
    const size_t piece = x->bytes / size_;
    const std::optional<Result> result =
        result_for(*x, piece_shape(*x), out, x->data + me_ * piece);
    if (!result) return declined();
    return run(Call::ReduceScatter, result->object, [&](Caller& caller) {
      for (int rank = 0; rank <= size_; ++rank) bounds_[rank] = rank * piece;
      return shm::reduce_scatter(channel_, caller, x->into(result->data, Call::ReduceScatter),
                                 bounds_);
    });
  }

  nb::object allgather(nb::handle object, nb::handle axis, nb::handle stack, nb::handle out) {
    return gather_to(Call::Allgather, 0, object, axis, stack, out);
  }

  nb::object gather(nb::handle object, nb::handle root_object, nb::handle axis, nb::handle stack,
                    nb::handle out) {
    const std::optional<int> root = int_below(root_object, size_);
    return root ? gather_to(Call::Gather, *root, object, axis, stack, out) : declined();
  }

  nb::object broadcast(nb::handle object, nb::handle root, nb::handle out) {
    return spread(Call::Broadcast, object, root, out);
  }

  nb::object scatter(nb::handle object, nb::handle root, nb::handle axis, nb::handle counts,
                     nb::handle out) {
    if (!is_zero(axis) || !counts.is_none()) return declined();
    return spread(Call::Scatter, object, root, out);
  }

  nb::object alltoall(nb::handle object, nb::handle counts, nb::handle out) {
    const std::optional<Plain> x = Plain::from(object);
    if (!x || !counts.is_none() || !splits_evenly(*x)) return declined();
    // In place is safe: a chunk is overwritten only after it has been staged.
    const std::optional<Result> result = result_for(*x, x->shape, out, x->data);
    if (!result) return declined();
    return run(Call::Alltoall, result->object, [&](Caller& caller) {
      cut(outgoing_, x->data, x->bytes / size_);
      cut(incoming_, result->data, x->bytes / size_);
      if (result->data != x->data) {
        const direct::Pull pull{
            sign(*x, Call::Alltoall), {x->data, x->bytes}, me_ * x->bytes / size_};
        if (const auto outcome = direct::pull(channel_, caller, pull, incoming_)) return *outcome;
      }
      Move move(channel_, caller, outgoing_);
      const Status status = move.begin(sign(*x, Call::Alltoall));
      return status == Status::Ok ? move.finish(incoming_) : status;
    });
  }

 private:
  struct Reducible : Plain {
    ReduceOp op;
    Fold fold;

    Folding into(char* dst, Call call, int root = 0) const {
      return {sign(*this, call, static_cast<int>(op), root), fold, data, dst, bytes};
    }
  };

  static std::optional<Result> nothing() { return Result{nb::none(), nullptr}; }

  static void cut(std::vector<Piece>& pieces, char* data, size_t bytes) {
    for (size_t i = 0; i < pieces.size(); ++i) pieces[i] = {data + i * bytes, bytes};
  }

  bool splits_evenly(const Plain& x) const { return !x.shape.empty() && x.shape[0] % size_ == 0; }
  Rows piece_shape(const Plain& x) const { return {x.shape[0] / size_, x.shape.subspan(1)}; }

  std::optional<Reducible> reducible(nb::handle object, nb::handle op_object) const {
    const std::optional<Plain> x = Plain::from(object);
    const std::optional<ReduceOp> op = ops_.read<ReduceOp>(op_object);
    const Fold fold = x && op ? loops().find_fold(x->dtype, *op) : nullptr;
    if (!fold) return std::nullopt;
    return Reducible{*x, *op, fold};
  }

  // The scratch vectors may be used only inside `pump`, behind the gate.
  template <class Pump>
  bool completes(Call call, Pump pump, PythonCaller& caller) {
    if (!channel_.usable() || !gate_.enter()) return false;
    channel_.enter(kCallNames[static_cast<int>(call)]);
    const Status status = pump(caller);
    caller.hold_gil();
    gate_.leave();
    return caller.settle(status) == Status::Ok;
  }

  template <class Pump>
  bool completes(Call call, Pump pump) {
    PythonCaller caller;
    return completes(call, pump, caller);
  }

  template <class Pump>
  nb::object run(Call call, const nb::object& result, Pump pump) {
    return completes(call, pump) ? result : declined();
  }

  template <class Number>
  bool allreduce_in_place(Number& number, DType dtype, ReduceOp op, Call call) {
    char* const data = reinterpret_cast<char*>(&number);
    const Folding folding{sign(layout_of(dtype, {}), call, static_cast<int>(op)),
                          loops().find_fold(dtype, op), data, data, sizeof(number)};
    return completes(call,
                     [&](Caller& caller) { return shm::allreduce(channel_, caller, folding); });
  }

  nb::object allreduce_number(nb::handle object, nb::handle op_object) {
    const std::optional<ReduceOp> op = ops_.read<ReduceOp>(op_object);
    if (op && PyFloat_CheckExact(object.ptr())) {
      double value = PyFloat_AS_DOUBLE(object.ptr());
      if (allreduce_in_place(value, DType::Float64, *op, Call::Allreduce)) return nb::float_(value);
    } else if (op && *op != ReduceOp::Avg && PyLong_CheckExact(object.ptr())) {
      int overflow;
      long long value = PyLong_AsLongLongAndOverflow(object.ptr(), &overflow);
      if (!overflow && allreduce_in_place(value, DType::Int64, *op, Call::AllreduceInt))
        return nb::int_(value);
    }
    return declined();
  }

  nb::object allreduce_small(const Reducible& x) {
    LateResult result(x);
    const auto pump = [&](Caller& caller) {
      return shm::allreduce(channel_, caller, x.into(result.data(), Call::Allreduce));
    };
    return completes(Call::Allreduce, pump, result) ? result.deliver() : declined();
  }

  nb::object allreduce_nest(nb::handle object, nb::handle op_object, nb::handle out) {
    const std::optional<ReduceOp> op = ops_.read<ReduceOp>(op_object);
    std::optional<Nest> nest = op ? Nest::from(object, out) : std::nullopt;
    if (!nest || (*op == ReduceOp::Avg && nest->has_ints())) return declined();
    const auto fold_of = [&](const Nest::Run& run) { return loops().find_fold(run.dtype, *op); };
    if (!std::ranges::all_of(nest->runs(), fold_of)) return declined();
    const uint64_t signature = sign(nest->layout(), Call::AllreduceNest, static_cast<int>(*op));
    const bool done = completes(Call::AllreduceNest, [&](Caller& caller) {
      if (nest->bytes() > kLongWorkBytes) caller.before_long_work();
      nest->pack();
      for (const Nest::Run& run : nest->runs()) {
        const Folding folding{signature, fold_of(run), run.data, run.data, run.bytes};
        if (Status status = shm::allreduce(channel_, caller, folding); status != Status::Ok)
          return status;
      }
      nest->unpack();
      return Status::Ok;
    });
    return done ? nest->result() : declined();
  }

  nb::object gather_to(Call call, int root, nb::handle object, nb::handle axis, nb::handle stack,
                       nb::handle out) {
    const std::optional<Plain> x = Plain::from(object);
    if (!x || x->shape.empty() || !is_zero(axis) || !PyBool_Check(stack.ptr())) return declined();
    const bool stacked = stack.is(Py_True), receives = call == Call::Allgather || root == me_;
    const Rows shape =
        stacked ? Rows(size_, x->shape) : Rows(size_ * x->shape[0], x->shape.subspan(1));
    const std::optional<Result> result =
        receives ? result_for(*x, shape, out, x->data - me_ * x->bytes) : nothing();
    if (!result) return declined();
    return run(call, result->object, [&](Caller& caller) {
      const Piece outgoing{x->data, x->bytes};
      cut(incoming_, result->data, receives ? x->bytes : 0);
      const uint64_t signature = sign(*x, call, stacked, root);
      if (const auto outcome = direct::pull(channel_, caller, {signature, outgoing}, incoming_))
        return *outcome;
      Move move(channel_, caller, {&outgoing, 1});
      const Status status = move.begin(signature);
      return status == Status::Ok ? move.finish(incoming_) : status;
    });
  }

  // Broadcast and scatter, where only the root knows the result's layout.
  nb::object spread(Call call, nb::handle object, nb::handle root_object, nb::handle out) {
    const std::optional<int> root = int_below(root_object, size_);
    if (!root) return declined();
    return *root == me_ ? spread_from_here(call, object, out) : spread_to_here(call, *root, out);
  }

  nb::object spread_from_here(Call call, nb::handle object, nb::handle out) {
    const std::optional<Plain> x = Plain::from(object);
    const bool scatters = call == Call::Scatter;
    // bfloat16's type number is not the same in every process.
    if (!x || x->dtype == DType::BFloat16 || (scatters && !splits_evenly(*x))) return declined();
    const Rows rows = scatters ? piece_shape(*x) : Rows(0, {});
    const Shape shape = scatters ? rows : x->shape;
    const size_t bytes = scatters ? x->bytes / size_ : x->bytes;
    const std::optional<Result> result =
        result_for(*x, shape, out, x->data + (scatters ? me_ * bytes : 0));
    if (!result) return declined();
    return run(call, result->object, [&](Caller& caller) {
      if (const auto outcome = broadcast_directly(caller, call, me_, *x, result->data))
        return *outcome;
      auto& description = *reinterpret_cast<Description*>(channel_.next().description);
      description.type_number = x->descr->type_num;
      description.ndim = static_cast<int>(shape.size());
      std::ranges::copy(shape, description.shape);
      cut(outgoing_, x->data, scatters ? bytes : 0);
      if (!scatters) outgoing_[0].bytes = bytes;
      Move move(channel_, caller, lanes(call));
      const Status status =
          begin_spread(move, call, me_, layout_of(x->dtype, shape).on(Route::Express));
      return status == Status::Ok ? finish_spread(move, me_, result->data) : status;
    });
  }

  nb::object spread_to_here(Call call, int root, nb::handle out) {
    const std::optional<Plain> given = Plain::writable(out);
    if (!given && !out.is_none()) return declined();
    nb::object result = nb::borrow(out);
    return run(call, result, [&](PythonCaller& caller) {
      if (given) {
        if (const auto outcome = broadcast_directly(caller, call, root, *given, given->data))
          return *outcome;
      }
      cut(outgoing_, nullptr, 0);
      Move move(channel_, caller, lanes(call));
      const uint64_t layout = given ? layout_of(given->dtype, given->shape).on(Route::Express) : 0;
      if (Status status = begin_spread(move, call, root, layout); status != Status::Ok)
        return status;
      if (!given) {
        caller.hold_gil();
        const auto& description =
            *reinterpret_cast<Description*>(channel_.posted(root).description);
        PyArray_Descr* const descr = PyArray_DescrFromType(description.type_number);
        result = new_result(descr, Shape(description.shape, description.ndim));
        Py_DECREF(descr);
        if (!result.is_valid()) {
          channel_.fail(Fault::Abandoned, {me_});
          return Status::Interrupted;
        }
      }
      return finish_spread(move, root,
                           PyArray_BYTES(reinterpret_cast<PyArrayObject*>(result.ptr())));
    });
  }

  // `own` is the root's input, and elsewhere the `out` that `dst` belongs to.
  direct::Outcome broadcast_directly(Caller& caller, Call call, int root, const Plain& own,
                                     char* dst) {
    if (call != Call::Broadcast || own.bytes < direct::kLeastBytes) return std::nullopt;
    cut(incoming_, nullptr, 0);
    incoming_[root] = {dst, own.bytes};
    return direct::pull(channel_, caller, {sign(own, call, 0, root), {own.data, own.bytes}},
                        incoming_);
  }

  std::span<const Piece> lanes(Call call) const {
    return std::span(outgoing_).first(call == Call::Scatter ? size_ : 1);
  }

  Status begin_spread(Move& move, Call call, int root, uint64_t layout) {
    const Status status = move.begin(sign(Signature(), call, 0, root), layout);
    for (int rank = 0; status == Status::Ok && rank < size_; ++rank) {
      const uint64_t expected = channel_.posted(rank).claim.layout;
      if (expected && expected != channel_.posted(root).claim.layout) return Status::Disagreed;
    }
    return status;
  }

  Status finish_spread(Move& move, int root, char* dst) {
    cut(incoming_, nullptr, 0);
    incoming_[root] = {dst, channel_.posted(root).claim.extent};
    return move.finish(incoming_);
  }

  Channel& channel_;
  Gate& gate_;
  const Spellings ops_;
  const int me_, size_;
  std::vector<Piece> outgoing_, incoming_;
  std::vector<size_t> bounds_;
};

std::map<std::string_view, Shortcut> shortcuts;

template <class... Arguments>
constexpr auto places_of(nb::object (Express::*)(Arguments...)) {
  return std::index_sequence_for<Arguments...>();
}

// Any argument may be None.
template <auto method>
void bind(nb::class_<Express>& type, const char* name) {
  [&]<size_t... place>(std::index_sequence<place...>) {
    type.def(name, method, (static_cast<void>(place), nb::arg().none())...);
    shortcuts[name] = {reinterpret_cast<PyTypeObject*>(type.ptr()), sizeof...(place),
                       [](PyObject* express, [[maybe_unused]] PyObject* const* arguments) {
                         return (nb::inst_ptr<Express>(express)->*method)(arguments[place]...);
                       }};
  }(places_of(method));
}

}  // namespace

Shortcut shortcut_named(std::string_view name) { return shortcuts.at(name); }

void bind_express(nb::module_& module) {
  nb::class_<Gate>(module, "Gate")
      .def(nb::init<>())
      .def_rw("reserved_for", &Gate::reserved_for)
      .def("enter", &Gate::enter)
      .def("leave", &Gate::leave);

  nb::class_<Express> type(module, "Express");
  type.def(nb::init<Channel&, Gate&, nb::dict>(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>());
  bind<&Express::barrier>(type, "barrier");
  bind<&Express::allreduce>(type, "allreduce");
  bind<&Express::scan>(type, "scan");
  bind<&Express::reduce>(type, "reduce");
  bind<&Express::reduce_scatter>(type, "reduce_scatter");
  bind<&Express::allgather>(type, "allgather");
  bind<&Express::gather>(type, "gather");
  bind<&Express::broadcast>(type, "broadcast");
  bind<&Express::scatter>(type, "scatter");
  bind<&Express::alltoall>(type, "alltoall");
}

}  // namespace distops::python
