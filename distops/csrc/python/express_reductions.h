// The express route's collectives that fold.
#pragma once

#include "python/enums.h"
#include "python/express_calls.h"
#include "python/express_nest.h"
#include "shm/reductions.h"
#include "shm/tuning.h"

namespace distops::python::express {

class Reductions : Collectives {
 public:
  Reductions(Channel& channel, Gate& gate, nb::dict ops)
      : Collectives(channel, gate), ops_(ops), bounds_(size_ + 1) {}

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

 private:
  struct Reducible : Plain {
    ReduceOp op;
    Fold fold;

    Folding into(char* dst, Call call, int root = 0) const {
      return {sign(*this, call, static_cast<int>(op), root), fold, data, dst, bytes};
    }
  };

  std::optional<Reducible> reducible(nb::handle object, nb::handle op_object) const {
    const std::optional<Plain> x = Plain::from(object);
    const std::optional<ReduceOp> op = ops_.read<ReduceOp>(op_object);
    const Fold fold = x && op ? loops().find_fold(x->dtype, *op) : nullptr;
    if (!fold) return std::nullopt;
    return Reducible{*x, *op, fold};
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

  const Spellings ops_;
  std::vector<size_t> bounds_;
};

}  // namespace distops::python::express
