// The collectives that fold.

#include "comm/adapter.h"
#include "comm/arguments.h"
#include "comm/collectives.h"
#include "comm/numbers.h"

namespace distops::python {
namespace {

// Up to here a new result is made while the call waits for its peers.
constexpr size_t kLateResultBytes = 2 << 10;

// None for a function of the user's.
std::optional<ReduceOp> as_op(nb::handle value) {
  static Imported convert("distops.enums", "as_collective_reduction");
  // Programs pass the same few objects every time.
  static struct {
    PyObject* spelling;
    ReduceOp op;
  } seen[16];
  static size_t count = 0;
  for (size_t at = 0; at < std::min(count, std::size(seen)); ++at) {
    if (value.is(seen[at].spelling)) return seen[at].op;
  }
  if (PyCallable_Check(value.ptr())) return std::nullopt;
  const ReduceOp op = static_cast<ReduceOp>(PyLong_AsLong(convert(value).ptr()));
  auto& entry = seen[count++ % std::size(seen)];
  entry.op = op;
  Py_XSETREF(entry.spelling, value.inc_ref().ptr());
  return op;
}

template <class... Arguments>
nb::object fold_by_function(Call& call, const char* name, Arguments... arguments) {
  call.become_composite();
  return Imported("distops.comm.user_ops", name)(call.comm.inner_calls(), nb::handle(arguments)...);
}

Inputs::Rules rules_for(ReduceOp op) {
  return {.use = Buffer::Use::Reduce, .counts_bools = op == ReduceOp::Sum || op == ReduceOp::Avg};
}

Exchange folding(Signature signature, const Layout& x, ReduceOp op) {
  return {.header = {signature.value()},
          .dtype = *x.code,
          .op = op,
          .fold = loops().find_fold(*x.code, op)};
}

void check_reducible(const Layout& x, ReduceOp op, const Tree& tree, size_t leaf) {
  static Imported check("distops.dtypes", "check_reducible");
  if (!x.code || !loops().find_fold(*x.code, op))
    check(x.dtype, operation_for(op), tree.name(leaf));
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

// Of allreduce, reduce and scan, whose results are like their inputs.
struct Elementwise {
  Collective collective;
  int root = -1;
  bool exclusive = false;
};

nb::object fold_elements(Call& call, Elementwise how, nb::handle x, ReduceOp op, nb::handle out) {
  const bool receives = how.root < 0 || how.root == call.rank;
  const bool is_scan = how.collective == Collective::Scan;
  const Tree tree(x, "x");
  Inputs inputs(call, tree, rules_for(op));
  Signature signature = call.sign(static_cast<int>(how.collective) | static_cast<int>(op) << 8 |
                                  how.exclusive << 16 | uint64_t(how.root + 1) << 32);
  if (tree.is_nested()) signature.add(tree.structure());
  bool has_numbers = false;
  for (size_t leaf = 0; leaf < inputs.size(); ++leaf) {
    sign_leaf(signature, inputs[leaf]);
    if (inputs[leaf].value) continue;
    check_reducible(inputs[leaf].buffer, op, tree, leaf);
    has_numbers |= is_number(inputs[leaf].buffer);
  }
  if (!receives) out = nb::none();
  const int ranks = is_scan ? call.rank + !how.exclusive : call.size;
  const bool is_settled =
      has_numbers && NumberCall{call, signature, inputs, !out.is_none()}.fold(op, ranks, is_scan);
  if (is_settled && !tree.is_nested()) {
    call.finish();
    return receives ? inputs[0].value : nb::none();
  }
  if (has_numbers) signature.add(1);

  Runs runs;
  inputs.find_runs(runs);
  if (runs.empty() && is_settled) call.finish();
  Results results(call, tree, out, Buffer::Use::ReduceInto);
  const auto prepare = [&] {
    results.expect_like(inputs);
    results.check_aliases(&inputs, true);
    results.protect(inputs, [&](size_t at) { return results[at].is_same_view(inputs[at].buffer); });
    results.allocate(runs);
  };
  const bool is_late = receives && out.is_none() && !tree.is_nested() &&
                       !inputs[0].buffer.on_gpu() && !runs.empty() &&
                       inputs[0].buffer.bytes() <= kLateResultBytes;
  if (receives && !is_late) prepare();
  if (runs.empty() && !is_settled) call.agree(signature);
  for (size_t number = 0; number < runs.size(); ++number) {
    const Buffer& first = inputs[runs[number].leaves[0]].buffer;
    Pieces sources, targets;
    inputs.add(runs[number], sources.pad(how.root).next());
    if (how.root >= 0) sources.pad(call.size);
    targets.next();
    Exchange exchange = folding(signature, first, op);
    exchange.exclusive = how.exclusive;
    const auto find_targets = [&] {
      if (is_late) prepare();
      results.add(number, runs[number], targets);
    };
    if (is_late) {
      exchange.meanwhile = find_targets;
    } else if (receives) {
      find_targets();
    }
    call.exchange(how.collective, exchange, sources, targets, &first);
  }
  call.finish();
  if (!receives) return nb::none();
  for (size_t leaf = 0; ranks == 0 && leaf < inputs.size(); ++leaf) {
    if (!inputs[leaf].value) fill_with_empty_value(results[leaf], op);
  }
  return results.deliver();
}

}  // namespace

nb::object allreduce(Call& call, PyObject* const* arguments) {
  const nb::handle x = arguments[0], function = arguments[1], out = arguments[2];
  const std::optional<ReduceOp> op = as_op(function);
  if (!op) return fold_by_function(call, "allreduce", x, function, out);
  return fold_elements(call, {Collective::Allreduce}, x, *op, out);
}

nb::object reduce(Call& call, PyObject* const* arguments) {
  const nb::handle x = arguments[0], function = arguments[1], out = arguments[3];
  const std::optional<ReduceOp> op = as_op(function);
  const int root = as_rank(arguments[2], call.size);
  if (!op) return fold_by_function(call, "reduce", x, function, nb::int_(root), out);
  return fold_elements(call, {Collective::ReduceScatter, root}, x, *op, out);
}

nb::object scan(Call& call, PyObject* const* arguments) {
  const nb::handle x = arguments[0], function = arguments[1], out = arguments[3];
  const std::optional<ReduceOp> op = as_op(function);
  const bool exclusive = as_flag(arguments[2], "exclusive");
  if (!op) return fold_by_function(call, "scan", x, function, nb::bool_(exclusive), out);
  if (op == ReduceOp::Avg) complain("no_average_in_scan");
  return fold_elements(call, {Collective::Scan, -1, exclusive}, x, *op, out);
}

nb::object reduce_scatter(Call& call, PyObject* const* arguments) {
  const nb::handle x = arguments[0], function = arguments[1], counts = arguments[3],
                   out = arguments[4];
  const std::optional<ReduceOp> op = as_op(function);
  if (!op) return fold_by_function(call, "reduce_scatter", x, function, arguments[2], counts, out);
  const Tree tree = Tree::leaf_only(x, "x");
  Inputs inputs(call, tree, {.use = Buffer::Use::Reduce});
  Buffer& source = inputs[0].buffer;
  check_reducible(source, *op, tree, 0);
  const int axis = as_axis(arguments[2], source.ndim());
  Lengths lengths;
  piece_lengths(lengths, counts, source, axis, call.size);
  Signature signature = call.sign(-1).add(static_cast<int>(*op)).add(axis);
  source.sign(signature);
  for (npy_intp length : lengths) signature.add(length);

  Layout piece = source;
  piece.shape[axis] = lengths[call.rank];
  Results results(call, tree, out, Buffer::Use::ReduceInto);
  results.expect(0, piece);
  results.protect(inputs, [&](size_t) {
    return is_slice_of(results[0], source, axis, sum_of({lengths.data(), size_t(call.rank)}));
  });
  results.allocate();
  Pieces sources, targets;
  sources.cut(source, axis, lengths);
  targets.next().add(results[0]);
  Exchange exchange = folding(signature, source, *op);
  call.exchange(Collective::ReduceScatter, exchange, sources, targets, &source);
  call.finish();
  return results.deliver();
}

}  // namespace distops::python
