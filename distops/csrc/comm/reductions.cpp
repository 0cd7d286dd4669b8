// The collectives that fold.

#include "comm/adapter.h"
#include "comm/arguments.h"
#include "comm/collectives.h"
#include "comm/numbers.h"

namespace distops::python {
namespace {

// Up to here a new result is made while the call waits for its peers.
constexpr size_t kLateResultBytes = 2 << 10;

template <class... Arguments>
nb::object fold_by_function(Call& call, const char* name, Arguments... arguments) {
  call.become_composite();
  return Imported("distops.comm.user_ops", name)(call.comm.inner_calls(), nb::handle(arguments)...);
}

Inputs::Rules rules_for(ReduceOp op) {
  return {.use = Buffer::Use::Reduce, .counts_bools = op == ReduceOp::Sum || op == ReduceOp::Avg};
}

Fold read_operand(Call& call, Buffer& buffer, nb::handle x, ReduceOp op) {
  read_input(call, buffer, x, Buffer::Use::Reduce);
  return fold_for(buffer, op, name_x);
}

// allreduce, reduce and scan, whose results are like their inputs.
class Elementwise {
 public:
  Elementwise(Call& call, Collective collective, ReduceOp op, int root = -1, bool exclusive = false)
      : call_(call),
        collective_(collective),
        op_(op),
        root_(root),
        exclusive_(exclusive),
        receives_(root < 0 || root == call.rank),
        ranks_(collective == Collective::Scan ? call.rank + !exclusive : call.size),
        signature_(call.sign(static_cast<int>(collective) | static_cast<int>(op) << 8 |
                             exclusive << 16 | uint64_t(root + 1) << 32)) {}

  nb::object run(nb::handle x, nb::handle out) {
    if (!receives_) out = nb::none();
    if (Tree::is_container(x) || PyLong_CheckExact(x.ptr()) || PyFloat_CheckExact(x.ptr()) ||
        (PyBool_Check(x.ptr()) && rules_for(op_).counts_bools)) {
      return fold_tree(x, out);
    }
    Buffer source;
    const Fold fold = read_operand(call_, source, x, op_);
    return is_number(source) ? fold_tree(x, out) : fold_array(source, fold, out);
  }

 private:
  nb::object fold_array(Buffer& source, Fold fold, nb::handle out) {
    source.sign(signature_);
    Result result;
    Pieces sources, targets;
    targets.next();
    const auto prepare = [&] {
      call_.caller.hold_gil();
      result.expect_like(call_, source, out, Buffer::Use::ReduceInto);
      result.protect(call_, source, [&] { return result.target.is_same_view(source); });
      result.allocate(call_);
      targets.add(result.target);
    };
    const bool is_late = out.is_none() && !source.on_gpu() && source.bytes() <= kLateResultBytes;
    if (receives_ && !is_late) prepare();
    sources.pad(root_).next().add(source);
    exchange(sources, targets, source, fold,
             receives_ && is_late ? FunctionRef<void()>(prepare) : FunctionRef<void()>());
    call_.finish();
    if (ranks_ == 0) fill_with_empty_value(result.target, op_);
    return receives_ ? result.deliver() : nb::none();
  }

  [[gnu::noinline]] nb::object fold_tree(nb::handle x, nb::handle out) {
    const Tree tree(x, "x");
    Inputs inputs(call_, tree, rules_for(op_));
    if (tree.is_nested()) signature_.add(tree.structure());
    for (size_t leaf = 0; leaf < inputs.size(); ++leaf) {
      sign_leaf(signature_, inputs[leaf]);
      if (inputs[leaf].value) continue;
      fold_for(inputs[leaf].buffer, op_, [&] { return tree.name(leaf); });
    }
    const bool is_settled = NumberCall{call_, signature_, inputs, !out.is_none()}.fold(
        op_, ranks_, collective_ == Collective::Scan);
    signature_.add(1);
    Runs runs;
    inputs.find_runs(runs);
    if (runs.empty() && is_settled) {
      call_.finish();
      return receives_ ? tree.rebuild([&](size_t leaf) { return inputs[leaf].value; }) : nb::none();
    }

    Results results(call_, tree, out, Buffer::Use::ReduceInto);
    if (receives_) {
      results.expect_like(inputs);
      results.check_aliases(&inputs, true);
      results.protect(inputs,
                      [&](size_t at) { return results[at].is_same_view(inputs[at].buffer); });
      results.allocate(runs);
    }
    if (runs.empty()) call_.agree(signature_);
    for (size_t number = 0; number < runs.size(); ++number) {
      Pieces sources, targets;
      inputs.add(runs[number], sources.pad(root_).next());
      targets.next();
      if (receives_) results.add(number, runs[number], targets);
      const Buffer& first = inputs[runs[number].leaves[0]].buffer;
      exchange(sources, targets, first, loops().find_fold(*first.code, op_), {});
    }
    call_.finish();
    for (size_t leaf = 0; ranks_ == 0 && leaf < inputs.size(); ++leaf) {
      if (!inputs[leaf].value) fill_with_empty_value(results[leaf], op_);
    }
    return receives_ ? results.deliver() : nb::none();
  }

  void exchange(Pieces& sources, const Pieces& targets, const Layout& like, Fold fold,
                FunctionRef<void()> meanwhile) {
    if (root_ >= 0) sources.pad(call_.size);
    Exchange exchange{.header = {signature_.value()},
                      .dtype = *like.code,
                      .op = op_,
                      .fold = fold,
                      .exclusive = exclusive_,
                      .meanwhile = meanwhile};
    call_.exchange(collective_, exchange, sources, targets, &like);
  }

  Call& call_;
  const Collective collective_;
  const ReduceOp op_;
  const int root_;
  const bool exclusive_, receives_;
  const int ranks_;  // that are folded here
  Signature signature_;
};

}  // namespace

Fold fold_for(const Layout& x, ReduceOp op, Label label) {
  static Imported check("distops.dtypes", "check_reducible");
  const Fold fold = x.code ? loops().find_fold(*x.code, op) : nullptr;
  if (!fold) check(x.dtype, operation_for(op), label());
  return fold;
}

void fill_with_empty_value(Buffer& target, ReduceOp op) {
  static Imported empty_value("distops.dtypes", "empty_value");
  static Name fill("fill");
  if (op == ReduceOp::Sum && target.is_contiguous && !target.on_gpu()) {
    std::memset(target.data, 0, target.bytes());
  } else {
    fill(target.view(), empty_value(target.dtype, operation_for(op)));
  }
}

std::optional<ReduceOp> as_op(nb::handle value) {
  static OpReader read("distops.enums", "as_collective_reduction");
  if (PyCallable_Check(value.ptr())) return std::nullopt;
  return read(value);
}

nb::object allreduce(Call& call, PyObject* const* arguments) {
  const nb::handle x = arguments[0], function = arguments[1], out = arguments[2];
  const std::optional<ReduceOp> op = as_op(function);
  if (!op) return fold_by_function(call, "allreduce", x, function, out);
  return Elementwise(call, Collective::Allreduce, *op).run(x, out);
}

nb::object reduce(Call& call, PyObject* const* arguments) {
  const nb::handle x = arguments[0], function = arguments[1], out = arguments[3];
  const std::optional<ReduceOp> op = as_op(function);
  const int root = as_rank(arguments[2], call.size);
  if (!op) return fold_by_function(call, "reduce", x, function, nb::int_(root), out);
  return Elementwise(call, Collective::ReduceScatter, *op, root).run(x, out);
}

nb::object scan(Call& call, PyObject* const* arguments) {
  const nb::handle x = arguments[0], function = arguments[1], out = arguments[3];
  const std::optional<ReduceOp> op = as_op(function);
  const bool exclusive = as_flag(arguments[2], "exclusive");
  if (!op) return fold_by_function(call, "scan", x, function, nb::bool_(exclusive), out);
  if (op == ReduceOp::Avg) complain("no_average_in_scan");
  return Elementwise(call, Collective::Scan, *op, -1, exclusive).run(x, out);
}

nb::object reduce_scatter(Call& call, PyObject* const* arguments) {
  const nb::handle x = arguments[0], function = arguments[1], counts = arguments[3],
                   out = arguments[4];
  const std::optional<ReduceOp> op = as_op(function);
  if (!op) return fold_by_function(call, "reduce_scatter", x, function, arguments[2], counts, out);
  Buffer source;
  const Fold fold = read_operand(call, source, x, *op);
  const int axis = as_axis(arguments[2], source.ndim());
  Lengths lengths;
  piece_lengths(lengths, counts, source, axis, call.size);
  Signature signature = call.sign(-1).add(static_cast<int>(*op)).add(axis);
  source.sign(signature);
  for (npy_intp length : lengths) signature.add(length);

  Layout piece = source;
  piece.shape[axis] = lengths[call.rank];
  Result result;
  result.expect(call, piece, out, Buffer::Use::ReduceInto);
  result.protect(call, source, [&] {
    return is_slice_of(result.target, source, axis, sum_of({lengths.data(), size_t(call.rank)}));
  });
  result.allocate(call);
  Pieces sources, targets;
  sources.cut(source, axis, lengths);
  targets.next().add(result.target);
  Exchange exchange{.header = {signature.value()}, .dtype = *source.code, .op = *op, .fold = fold};
  call.exchange(Collective::ReduceScatter, exchange, sources, targets, &source);
  call.finish();
  return result.deliver();
}

}  // namespace distops::python
