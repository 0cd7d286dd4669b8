// allgather and gather. One array's length travels with its first data, so lengths that differ
// cost no extra step.

#include "comm/arguments.h"
#include "comm/collectives.h"
#include "comm/numbers.h"

namespace distops::python {

uint64_t Guess::of(Result& result, nb::handle out, const Buffer& x, int axis) {
  if (out.is_none()) return kNewArray;
  const Buffer& view = result.target;
  if (!result.foresee(out) || view.ndim() != x.ndim() || !view.has_dtype_of(x)) return kUnsure;
  for (int dim = 0; dim < x.ndim(); ++dim) {
    if (dim != axis && view.shape[dim] != x.shape[dim]) return kUnsure;
  }
  return view.may_overlap(x) ? kUnsure : kLength + view.shape[axis];
}

bool Guess::all_hold(const Headers& headers, int size, npy_intp length, size_t unit) {
  for (int rank = 0; rank < size; ++rank) {
    const uint64_t guess = headers[rank].expects;
    if (guess != kNothing && guess != kLength + length &&
        (guess != kNewArray || length * unit >= kLargeResultBytes)) {
      return false;
    }
  }
  return true;
}

namespace {

// How the ranks' arrays are put together.
struct Join {
  Join(const Layout& x, nb::handle given_axis, nb::handle stack)
      : stacks(as_flag(stack, "stack") || x.ndim() == 0),
        axis(as_axis(given_axis, x.ndim() + stacks)) {}

  int free_axis() const { return stacks ? -1 : axis; }
  uint64_t facts() const { return axis << 1 | stacks; }

  Layout joined(Layout layout, Shape lengths) const {
    if (stacks) {
      layout.shape.push_back(0);
      std::rotate(layout.shape.begin() + axis, layout.shape.end() - 1, layout.shape.end());
    }
    layout.shape[axis] = sum_of(lengths);
    return layout;
  }

  bool stacks;
  int axis;
};

class Gather {
 public:
  Gather(Call& call, int root, nb::handle axis, nb::handle stack, nb::handle out)
      : call_(call),
        root_(root),
        receives_(root < 0 || root == call.rank),
        axis_(axis),
        stack_(stack),
        out_(receives_ ? out : nb::none()),
        signature_(call.sign(-2).add(root)) {}

  nb::object run(nb::handle x) {
    if (Tree::is_container(x)) return gather_tree(x);
    Buffer source;
    read_input(call_, source, x, Buffer::Use::Move);
    return is_number(source) ? gather_tree(x) : gather_array(source);
  }

 private:
  nb::object gather_array(Buffer& x) {
    const Join join(x, axis_, stack_);
    x.sign(signature_.add(join.facts()), join.free_axis());
    Lengths lengths(call_.size, 1);
    Result result;
    Pieces sources, targets;
    const auto prepare = [&] {
      if (receives_) {
        result.expect(call_, join.joined(x, lengths), out_, Buffer::Use::MoveInto);
        result.protect(call_, x, [&] { return is_own_slice(x, result.target, join, lengths); });
        result.allocate(call_);
        targets.cut(result.target, join.axis, lengths);
      }
      targets.pad(call_.size);
    };
    const size_t unit = x.bytes(join.axis);
    if (!join.stacks && unit && !x.on_gpu()) {
      const uint64_t guess = receives_ ? Guess::of(result, out_, x, join.axis) : Guess::kNothing;
      Exchange exchange{.header = {signature_.value(), 0, guess}, .receiver = root_};
      const auto settle = [&](const Headers& headers) {
        for (int rank = 0; rank < call_.size; ++rank) lengths[rank] = headers[rank].bytes / unit;
        if (!Guess::all_hold(headers, call_.size, sum_of(lengths), unit)) return false;
        call_.caller.hold_gil();
        prepare();
        exchange.targets = targets;
        return true;
      };
      exchange.settle = settle;
      Pieces own;
      if (call_.exchange(Collective::Allgather, exchange, own.next().add(x), targets)) {
        return finish(result);
      }
    } else if (!join.stacks) {
      call_.share(signature_, &x.shape[join.axis], lengths.data(), sizeof(npy_intp));
    }
    prepare();
    exchange(sources.next().add(x), targets, x);
    return finish(result);
  }

  [[gnu::noinline]] nb::object gather_tree(nb::handle x) {
    const Tree tree(x, "x");
    Inputs inputs(call_, tree, {});
    SmallVector<Join, 1> joins;
    signature_.add(tree.structure());
    for (const Inputs::Leaf& leaf : inputs) {
      const Join& join = joins.emplace_back(
          leaf.buffer, leaf.value ? nb::int_(0) : nb::borrow<nb::object>(axis_), stack_);
      sign_leaf(signature_.add(join.facts()), leaf, join.free_axis());
    }
    const bool is_settled = NumberCall{call_, signature_, inputs, !out_.is_none()}.gather();
    Runs runs;
    inputs.find_runs(runs);
    if (runs.empty() && is_settled) call_.finish();
    const std::vector<npy_intp> lengths = learn_lengths(inputs, joins);
    const auto lengths_of = [&](size_t leaf) {
      return Shape(lengths).subspan(leaf * call_.size, call_.size);
    };

    Results results(call_, tree, out_);
    if (receives_) {
      for (size_t at = 0; at < inputs.size(); ++at) {
        inputs[at].value ? results.expect_value(at, inputs[at].value)
                         : results.expect(at, joins[at].joined(inputs[at].buffer, lengths_of(at)));
      }
      results.check_aliases(&inputs, false);
      results.protect(inputs, [&](size_t at) {
        return is_own_slice(inputs[at].buffer, results[at], joins[at], lengths_of(at));
      });
      results.allocate(runs);
    }
    if (runs.empty() && !is_settled) call_.agree(signature_);
    Lengths starts(inputs.size());
    for (const Run& run : runs) {
      Pieces sources, targets;
      inputs.add(run, sources.next());
      for (int rank = 0; receives_ && rank < call_.size; ++rank) {
        targets.next();
        for (size_t at : run.leaves) {
          targets.add_slice(results[at], joins[at].axis, starts[at], lengths_of(at)[rank]);
          starts[at] += lengths_of(at)[rank];
        }
      }
      exchange(sources, targets.pad(call_.size), inputs[run.leaves[0]].buffer);
    }
    return finish(results);
  }

  // By leaf, and then by rank.
  std::vector<npy_intp> learn_lengths(Inputs& inputs, std::span<const Join> joins) {
    const size_t size = call_.size, count = inputs.size();
    std::vector<npy_intp> lengths(count * size, 1);
    if (std::ranges::all_of(joins, &Join::stacks)) return lengths;
    std::vector<npy_intp> own(count, 1), all(count * size);
    for (size_t at = 0; at < count; ++at) {
      if (!joins[at].stacks) own[at] = inputs[at].buffer.shape[joins[at].axis];
    }
    call_.share(signature_.add(1), own.data(), all.data(), count * sizeof(npy_intp));
    for (size_t at = 0; at < all.size(); ++at) lengths[at % count * size + at / count] = all[at];
    return lengths;
  }

  bool is_own_slice(const Buffer& x, const Buffer& joined, Join join, Shape lengths) const {
    return is_slice_of(x, joined, join.axis, sum_of(lengths.first(call_.rank)));
  }

  void exchange(const Pieces& sources, const Pieces& targets, const Layout& like) {
    Exchange exchange{.header = {Signature(signature_).add(2).value()}, .receiver = root_};
    call_.exchange(Collective::Allgather, exchange, sources, targets, &like);
  }

  nb::object finish(auto& result) {
    call_.finish();
    return receives_ ? result.deliver() : nb::none();
  }

  Call& call_;
  const int root_;
  const bool receives_;
  const nb::handle axis_, stack_, out_;
  Signature signature_;
};

}  // namespace

nb::object allgather(Call& call, PyObject* const* arguments) {
  return Gather(call, -1, arguments[1], arguments[2], arguments[3]).run(arguments[0]);
}

nb::object gather(Call& call, PyObject* const* arguments) {
  const int root = as_rank(arguments[1], call.size);
  return Gather(call, root, arguments[2], arguments[3], arguments[4]).run(arguments[0]);
}

nb::object barrier(Call& call, PyObject* const*) {
  call.agree(call.sign(-3));
  call.finish();
  return nb::none();
}

}  // namespace distops::python
