// The express route's collectives that only move data, or nothing.
#pragma once

#include "python/express_calls.h"
#include "shm/direct.h"
#include "shm/move.h"

namespace distops::python::express {

// What a root tells the ranks that have to allocate its result.
struct Description {
  int type_number, ndim;
  npy_intp shape[NPY_MAXDIMS];
};
static_assert(sizeof(Description) <= sizeof(Slot::description));

class Moves : Collectives {
 public:
  Moves(Channel& channel, Gate& gate)
      : Collectives(channel, gate), outgoing_(size_), incoming_(size_) {}

  nb::object barrier() {
    return run(Call::Barrier, nb::none(), [&](Caller& caller) {
      return channel_.agree({sign(Signature(), Call::Barrier), 0, 0}, caller);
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
  static void cut(std::vector<Piece>& pieces, char* data, size_t bytes) {
    for (size_t i = 0; i < pieces.size(); ++i) pieces[i] = {data + i * bytes, bytes};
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

  std::vector<Piece> outgoing_, incoming_;
};

}  // namespace distops::python::express
