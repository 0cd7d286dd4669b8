#include "comm/operands.h"

namespace distops::python {
namespace {

Imported shares_memory("numpy", "shares_memory"), copy_array("distops.arrays", "copy");

// What stands in `out` for a result that is not written into it.
bool is_placeholder(nb::handle leaf) {
  PyObject* const raw = leaf.ptr();
  return !PyArray_CheckExact(raw) &&
         (leaf.is_none() || PyLong_Check(raw) || PyFloat_Check(raw) || PyComplex_Check(raw) ||
          PyUnicode_Check(raw) || PyBytes_Check(raw) || PyArray_IsScalar(raw, Generic));
}

}  // namespace

Inputs::Inputs(Call& call, const Tree& tree, Rules rules) {
  leaves_.reserve(tree.size());
  for (size_t at = 0; at < tree.size(); ++at) {
    Leaf& leaf = leaves_.emplace_back();
    const nb::handle given = tree.leaf(at);
    const auto label = [&] { return tree.name(at); };
    if (tree.is_nested() &&
        (given.is_none() || (rules.takes_text && PyUnicode_CheckExact(given.ptr())))) {
      leaf.value = nb::borrow(given);
    } else if (rules.counts_bools && PyBool_Check(given.ptr())) {
      leaf.buffer.read(nb::int_(given.is(Py_True) ? 1 : 0), rules.use, label);
    } else {
      leaf.buffer.read(given, rules.use, label);
      if (leaf.buffer.on_gpu()) call.note_gpu_array(leaf.buffer, label);
      if (tree.is_nested()) {
        leaf.origin = {reinterpret_cast<uint64_t>(leaf.buffer.data), leaf.buffer.geometry()};
      }
    }
  }
}

void Inputs::find_runs(Runs& runs) {
  for (size_t at = 0; at < size(); ++at) {
    if (leaves_[at].value) continue;
    const Buffer& own = leaves_[at].buffer;
    Run* const run = std::ranges::find_if(runs, [&](const Run& each) {
      const Buffer& first = leaves_[each.leaves[0]].buffer;
      return first.on_gpu() == own.on_gpu() && first.has_dtype_of(own);
    });
    (run == runs.end() ? runs.emplace_back() : *run).leaves.push_back(at);
  }
}

Results::Results(Call& call, const Tree& like, nb::handle out, Buffer::Use use)
    : call_(call), like_(like), out_(out, "out"), use_(use) {
  if (has_out() && (like.is_nested() || out_.is_nested())) like.check_mirrored_by(out_);
  leaves_.reserve(like.size());
  while (leaves_.size() < like.size()) leaves_.emplace_back();
}

// Returns whether `out` has an array there.
bool Results::read_out(size_t at) {
  if (!has_out()) return false;
  const nb::handle given = out_.leaf(at);
  if (out_.is_nested() && is_placeholder(given)) {
    if (out_.can_replace(at) || given.is(leaves_[at].value)) return false;
    complain("cannot_replace", out_.name(at), given);
  }
  Leaf& leaf = leaves_[at];
  leaf.target.read(given, use_, [&] { return out_.name(at); });
  has_tensors_ |= leaf.target.kind == Kind::Tensor || leaf.target.kind == Kind::CudaTensor;
  return leaf.is_given = true;
}

void Results::expect(size_t at, const Layout& layout) {
  Buffer& target = leaves_[at].target;
  if (!read_out(at)) {
    static_cast<Layout&>(target) = layout;
    return;
  }
  const auto label = [&] { return out_.name(at); };
  target.check_fits(layout, out_.leaf(at), label);
  if (target.on_gpu()) call_.note_gpu_array(target, label);
}

void Results::expect_value(size_t at, nb::handle value) {
  leaves_[at].value = nb::borrow(value);
  if (!read_out(at)) return;
  const auto label = [&] { return out_.name(at); };
  if (value.is_none() || PyUnicode_Check(value.ptr())) complain("no_array_for", label(), value);
  Buffer result;
  result.read(value, Buffer::Use::Move, label);
  leaves_[at].target.check_fits(result, out_.leaf(at), label);
}

void Results::expect_like(Inputs& inputs) {
  for (size_t at = 0; at < inputs.size(); ++at) {
    inputs[at].value ? expect_value(at, inputs[at].value) : expect(at, inputs[at].buffer);
  }
}

// Hosts and GPUs share one space of addresses.
const std::vector<size_t>& Results::given_by_address() {
  if (by_address_.empty()) {
    std::vector<std::pair<const char*, size_t>> starts;
    for (size_t at = 0; at < leaves_.size(); ++at) {
      const Buffer& target = leaves_[at].target;
      if (leaves_[at].is_given && target.bytes()) starts.emplace_back(target.span().start, at);
    }
    std::ranges::sort(starts);
    for (const auto& [start, at] : starts) by_address_.push_back(at);
  }
  return by_address_;
}

void Results::check_aliases(Inputs* inputs, bool are_elementwise) {
  if (!out_.is_nested()) return;
  const auto get_equal_results = [&](size_t i, size_t j) {
    const Buffer &a = leaves_[i].target, &b = leaves_[j].target;
    const Inputs::Origin from_a = (*inputs)[i].origin, from_b = (*inputs)[j].origin;
    if (from_b.address - from_a.address != static_cast<uint64_t>(b.data - a.data) ||
        !a.has_dtype_of(b)) {
      return false;
    }
    return (from_a.geometry == from_b.geometry && a.geometry() == b.geometry() &&
            a.data == b.data) ||
           (are_elementwise && from_a.geometry == a.geometry() && from_b.geometry == b.geometry());
  };
  const std::vector<size_t>& order = given_by_address();
  for (auto first = order.begin(); first != order.end(); ++first) {
    const Buffer& a = leaves_[*first].target;
    const char* const end = a.span().end;
    for (auto second = first + 1; second != order.end(); ++second) {
      const Buffer& b = leaves_[*second].target;
      if (b.span().start >= end) break;
      if (inputs && get_equal_results(*first, *second)) continue;
      if (shares_memory(a.host_view(), b.host_view()).is(Py_True)) {
        complain("aliased_outs", out_.name(std::min(*first, *second)),
                 out_.name(std::max(*first, *second)));
      }
    }
  }
}

void Results::protect(Inputs& inputs, FunctionRef<bool(size_t)> is_in_place) {
  if (!has_out()) return;
  const auto detach = [&](Buffer& source) {
    if (source.on_gpu()) call_.place(source.kind);
    source.detach();
  };
  if (leaves_.size() == 1 && inputs.size() == 1) {
    const Leaf& only = leaves_[0];
    if (only.is_given && !inputs[0].value && only.target.may_overlap(inputs[0].buffer) &&
        !is_in_place(0)) {
      detach(inputs[0].buffer);
    }
    return;
  }
  // How far the results reach that start at or before each, so that a search can stop early.
  const std::vector<size_t>& order = given_by_address();
  std::vector<Buffer::Span> spans;
  for (size_t at : order) {
    const Buffer::Span span = leaves_[at].target.span();
    spans.push_back({span.start, spans.empty() ? span.end : std::max(span.end, spans.back().end)});
  }
  for (size_t leaf = 0; leaf < inputs.size(); ++leaf) {
    Buffer& source = inputs[leaf].buffer;
    if (inputs[leaf].value) continue;
    const Buffer::Span span = source.span();
    size_t at = std::ranges::lower_bound(spans, span.end, {}, &Buffer::Span::start) - spans.begin();
    while (at-- > 0 && spans[at].end > span.start) {
      if (leaves_[order[at]].target.may_overlap(source) &&
          !(order[at] == leaf && is_in_place(leaf))) {
        detach(source);
        break;
      }
    }
  }
}

void Results::allocate(const Runs& runs) {
  for (size_t number = 0; number < runs.size(); ++number) {
    const auto& members = runs[number].leaves;
    const Buffer& first = leaves_[members[0]].target;
    if (first.on_gpu()) call_.place(first.kind);
    size_t fresh = 0, bytes = 0;
    for (size_t at : members) {
      Leaf& leaf = leaves_[at];
      if (!leaf.is_given) ++fresh, bytes += leaf.target.bytes();
      if (leaf.target.is_indirect) leaf.indirect = leaf.target.owner;
    }
    const bool shares = fresh > 1 && first.itemsize;
    for (size_t at : members) {
      Leaf& leaf = leaves_[at];
      if (leaf.indirect || (!leaf.is_given && !shares)) leaf.target.allocate();
    }
    if (!shares) continue;
    Buffer whole;
    whole.set_dtype(first.dtype);
    whole.kind = first.kind;
    whole.shape.push_back(bytes / first.itemsize);
    whole.allocate();
    size_t offset = 0;
    for (size_t at : members) {
      if (leaves_[at].is_given) continue;
      leaves_[at].target.carve(whole, offset);
      offset += leaves_[at].target.bytes();
    }
    wholes_.resize(runs.size());
    if (fresh == members.size()) wholes_[number] = whole;
  }
}

void Results::allocate() {
  Runs runs;
  runs.emplace_back().leaves.push_back(0);
  allocate(runs);
}

void Results::add(size_t run_number, const Run& run, Pieces& pieces) {
  if (run_number < wholes_.size() && wholes_[run_number].owner) {
    pieces.add(wholes_[run_number]);
  } else {
    for (size_t leaf : run.leaves) pieces.add(leaves_[leaf].target);
  }
}

nb::object Results::deliver() {
  const auto value = [this](size_t at) {
    return leaves_[at].value ? leaves_[at].value : leaves_[at].target.in_kind();
  };
  if (!has_out()) return like_.is_nested() ? like_.rebuild(value) : value(0);
  const nb::object tensors = has_tensors_ ? nb::list() : nb::object();
  for (size_t at = 0; at < leaves_.size(); ++at) {
    const Leaf& leaf = leaves_[at];
    if (!leaf.is_given) {
      if (!out_.leaf(at).is(leaf.value)) out_.replace(at, value(at));
      continue;
    }
    if (leaf.indirect) copy_array(leaf.indirect, leaf.target.owner);
    if (leaf.value) copy_array(leaf.target.view(), leaf.value);
    if (leaf.target.kind == Kind::Tensor || leaf.target.kind == Kind::CudaTensor) {
      nb::borrow<nb::list>(tensors).append(out_.leaf(at));
    }
  }
  if (has_tensors_) mark_written(tensors);
  return nb::borrow(out_.root());
}

}  // namespace distops::python
