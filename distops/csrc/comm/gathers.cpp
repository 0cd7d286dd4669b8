// allgather and gather. One array's length travels with its first data, so lengths that differ
// cost no extra step.

#include "comm/arguments.h"
#include "comm/collectives.h"
#include "comm/numbers.h"

namespace distops::python {

uint64_t Guess::of(nb::handle out, const Buffer& x, int axis) {
  if (out.is_none()) return kNewArray;
  if (Tree::is_container(out)) return kUnsure;
  Buffer view;
  view.read(out, Buffer::Use::MoveInto, [] { return std::string("out"); });
  if (view.ndim() != x.ndim() || view.is_indirect || view.may_overlap(x)) return kUnsure;
  Layout result = x;
  result.shape[axis] = view.shape[axis];
  return view.unfit(result) == Unfit::No ? kLength + view.shape[axis] : kUnsure;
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

class Gather {
 public:
  Gather(Call& call, nb::handle x, int root, nb::handle axis, nb::handle stack, nb::handle out)
      : call_(call),
        root_(root),
        receives_(root < 0 || root == call.rank),
        out_(receives_ ? out : nb::none()),
        tree_(x, "x"),
        inputs_(call, tree_, {}),
        signature_(call.sign(-2).add(root).add(tree_.structure())) {
    const bool stacks = as_flag(stack, "stack");
    for (const Inputs::Leaf& leaf : inputs_) {
      Join& join = joins_.emplace_back();
      join.stacks = stacks || leaf.buffer.ndim() == 0;
      join.axis = leaf.value ? 0 : as_axis(axis, leaf.buffer.ndim() + join.stacks);
      sign_leaf(signature_.add(join.axis << 1 | join.stacks), leaf, join.stacks ? -1 : join.axis);
    }
  }

  nb::object run() {
    const bool is_settled = NumberCall{call_, signature_, inputs_, !out_.is_none()}.gather();
    inputs_.find_runs(runs_);
    if (runs_.empty() && is_settled) call_.finish();
    Results results(call_, tree_, out_);
    if (!learn_lengths(results)) {
      signature_.add(1);
      prepare(results);
      if (runs_.empty() && !is_settled) call_.agree(signature_);
      for (const Run& run : runs_) {
        Pieces sources, targets;
        inputs_.add(run, sources.next());
        find_targets(results, run, targets);
        Exchange exchange{.header = {signature_.value()}, .receiver = root_};
        call_.exchange(Collective::Allgather, exchange, sources, targets,
                       &inputs_[run.leaves[0]].buffer);
      }
    }
    call_.finish();
    return receives_ ? results.deliver() : nb::none();
  }

 private:
  struct Join {
    int axis;
    bool stacks;
  };

  Shape lengths_of(size_t leaf) const { return {&lengths_[leaf * call_.size], size_t(call_.size)}; }

  // Returns whether the data has come with them.
  bool learn_lengths(Results& results) {
    const size_t size = call_.size;
    lengths_.reserve(inputs_.size() * size);
    while (lengths_.size() < inputs_.size() * size) lengths_.push_back(1);
    Lengths own;
    for (size_t leaf = 0; leaf < inputs_.size(); ++leaf) {
      if (!joins_[leaf].stacks) own.push_back(inputs_[leaf].buffer.shape[joins_[leaf].axis]);
    }
    if (own.empty()) return false;
    const Buffer& x = inputs_[0].buffer;
    if (!tree_.is_nested() && !x.on_gpu() && x.bytes(joins_[0].axis)) return try_at_once(results);
    Lengths all(own.size() * size);
    call_.share(signature_.add(2), own.data(), all.data(), own.size() * sizeof(npy_intp));
    for (size_t leaf = 0, column = 0; leaf < inputs_.size(); ++leaf) {
      if (joins_[leaf].stacks) continue;
      for (size_t rank = 0; rank < size; ++rank) {
        lengths_[leaf * size + rank] = all[rank * own.size() + column];
      }
      ++column;
    }
    return false;
  }

  bool try_at_once(Results& results) {
    const Buffer& x = inputs_[0].buffer;
    const size_t unit = x.bytes(joins_[0].axis);
    const uint64_t guess = receives_ ? Guess::of(out_, x, joins_[0].axis) : Guess::kNothing;
    Pieces sources, targets;
    sources.next().add(x);
    Exchange exchange{.header = {signature_.value(), 0, guess}, .receiver = root_};
    const auto settle = [&](const Headers& headers) {
      for (int rank = 0; rank < call_.size; ++rank) lengths_[rank] = headers[rank].bytes / unit;
      if (!Guess::all_hold(headers, call_.size, sum_of(lengths_), unit)) return false;
      call_.caller.hold_gil();
      prepare(results);
      find_targets(results, runs_[0], targets);
      exchange.targets = targets;
      return true;
    };
    exchange.settle = settle;
    return call_.exchange(Collective::Allgather, exchange, sources, targets);
  }

  void prepare(Results& results) {
    if (!receives_) return;
    for (size_t leaf = 0; leaf < inputs_.size(); ++leaf) {
      if (inputs_[leaf].value) {
        results.expect_value(leaf, inputs_[leaf].value);
        continue;
      }
      Layout joined = inputs_[leaf].buffer;
      const auto [axis, stacks] = joins_[leaf];
      if (stacks) {
        joined.shape.push_back(0);
        std::rotate(joined.shape.begin() + axis, joined.shape.end() - 1, joined.shape.end());
      }
      joined.shape[axis] = sum_of(lengths_of(leaf));
      results.expect(leaf, joined);
    }
    results.check_aliases(&inputs_, false);
    results.protect(inputs_, [&](size_t leaf) {
      return is_slice_of(inputs_[leaf].buffer, results[leaf], joins_[leaf].axis,
                         sum_of(lengths_of(leaf).first(call_.rank)));
    });
    results.allocate(runs_);
  }

  void find_targets(Results& results, const Run& run, Pieces& targets) {
    if (!receives_) {
      targets.pad(call_.size);
    } else if (const size_t first = run.leaves[0]; run.leaves.size() == 1) {
      targets.cut(results[first], joins_[first].axis, lengths_of(first));
    } else {
      Lengths starts(inputs_.size());
      for (int rank = 0; rank < call_.size; ++rank) {
        targets.next();
        for (size_t leaf : run.leaves) {
          targets.add_slice(results[leaf], joins_[leaf].axis, starts[leaf], lengths_of(leaf)[rank]);
          starts[leaf] += lengths_of(leaf)[rank];
        }
      }
    }
  }

  Call& call_;
  const int root_;
  const bool receives_;
  const nb::handle out_;
  const Tree tree_;
  Inputs inputs_;
  Signature signature_;
  SmallVector<Join, 1> joins_;
  Runs runs_;
  Lengths lengths_;  // by leaf, then by rank
};

}  // namespace

nb::object allgather(Call& call, PyObject* const* arguments) {
  return Gather(call, arguments[0], -1, arguments[1], arguments[2], arguments[3]).run();
}

nb::object gather(Call& call, PyObject* const* arguments) {
  const int root = as_rank(arguments[1], call.size);
  return Gather(call, arguments[0], root, arguments[2], arguments[3], arguments[4]).run();
}

nb::object barrier(Call& call, PyObject* const*) {
  call.agree(call.sign(-3));
  call.finish();
  return nb::none();
}

}  // namespace distops::python
