#include "comm/operands.h"

namespace distops::python {
namespace {

Imported shares_memory("numpy", "shares_memory");

// What stands in `out` for a result that is not written into it.
bool is_placeholder(nb::handle leaf) {
  PyObject* const raw = leaf.ptr();
  return !is_known_array(leaf) &&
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
    leaf.known = {reinterpret_cast<uint64_t>(given.ptr())};
    if (tree.is_nested() &&
        (given.is_none() || (rules.takes_text && PyUnicode_CheckExact(given.ptr())))) {
      leaf.value = nb::borrow(given);
    } else if (rules.counts_bools && PyBool_Check(given.ptr())) {
      leaf.buffer.read(nb::int_(given.is(Py_True) ? 1 : 0), rules.use, label);
    } else {
      read_input(call, leaf.buffer, given, rules.use, label);
    }
  }
}

Inputs::Origin Inputs::Leaf::origin() const {
  if (!buffer.owner || buffer.kind == Kind::Scalar || buffer.kind == Kind::Number) return known;
  return {reinterpret_cast<uint64_t>(buffer.data), buffer.geometry()};
}

void Inputs::find_runs(Runs& runs) {
  for (size_t at = 0; at < size(); ++at) {
    if (leaves_[at].value) continue;
    const Buffer& own = leaves_[at].buffer;
    Run* run = std::ranges::find_if(runs, [&](const Run& each) {
      const Buffer& first = leaves_[each.leaves[0]].buffer;
      return first.on_gpu() == own.on_gpu() && first.has_dtype_of(own);
    });
    if (run == runs.end()) run = &runs.emplace_back();
    if (at == 0) run->leaves.reserve(size());
    run->leaves.push_back(at);
  }
}

Results::Results(Call& call, const Tree& like, nb::handle out, Buffer::Use use)
    : call_(call), like_(like), out_(out.is(like.root()) ? like : own_out_), use_(use) {
  if (&out_ == &own_out_) own_out_.read(out, &like);
  if (has_out() && (like.is_nested() || out_.is_nested())) like.check_mirrored_by(out_);
  leaves_.reserve(like.size());
  while (leaves_.size() < like.size()) leaves_.emplace_back();
}

// None, unless `out` has an array there.
nb::handle Results::given(size_t at) const {
  if (!has_out()) return nb::none();
  const nb::handle leaf = out_.leaf(at);
  if (!out_.is_nested() || !is_placeholder(leaf)) return leaf;
  if (!out_.can_replace(at) && !leaf.is(leaves_[at].value))
    complain("cannot_replace", name(at), leaf);
  return nb::none();
}

std::string Results::name(size_t at) const { return out_.name(at, "out"); }

void Results::expect(size_t at, const Layout& layout) {
  leaves_[at].expect(call_, layout, given(at), use_, [&] { return name(at); });
}

void Results::expect_value(size_t at, nb::handle value) {
  leaves_[at].value = nb::borrow(value);
  if (given(at).is_none()) return;
  if (value.is_none() || PyUnicode_Check(value.ptr())) complain("no_array_for", name(at), value);
  Buffer result;
  result.read(value, Buffer::Use::Move, [&] { return like_.name(at); });
  expect(at, result);
}

void Results::expect_like(Inputs& inputs) {
  for (size_t at = 0; at < inputs.size(); ++at) {
    const auto label = [&] { return name(at); };
    inputs[at].value ? expect_value(at, inputs[at].value)
                     : leaves_[at].expect_like(call_, inputs[at].buffer, given(at), use_, label);
  }
}

// Hosts and GPUs share one space of addresses.
void Results::find_extents() {
  if (!extents_.empty()) return;
  extents_.reserve(leaves_.size());
  for (size_t at = 0; at < leaves_.size(); ++at) {
    if (!leaves_[at].out) continue;
    const Buffer::Span span = leaves_[at].target.span();
    if (span.start < span.end) extents_.push_back({span.start, span.end, span.end, at});
  }
  std::ranges::sort(extents_, {}, &Extent::start);
  for (size_t at = 1; at < extents_.size(); ++at) {
    extents_[at].reach = std::max(extents_[at].end, extents_[at - 1].reach);
  }
}

void Results::check_aliases(Inputs* inputs, bool are_elementwise) {
  if (!out_.is_nested()) return;
  check_replaced(inputs);
  const auto get_equal_results = [&](size_t i, size_t j) {
    const Buffer &a = leaves_[i].target, &b = leaves_[j].target;
    const Inputs::Origin from_a = (*inputs)[i].origin(), from_b = (*inputs)[j].origin();
    if (from_b.address - from_a.address != static_cast<uint64_t>(b.data - a.data) ||
        !a.has_dtype_of(b)) {
      return false;
    }
    const bool are_one = a.data == b.data && a.geometry() == b.geometry();
    return (are_one && from_a.geometry == from_b.geometry) ||
           (are_elementwise && from_a.geometry == a.geometry() && from_b.geometry == b.geometry());
  };
  find_extents();
  for (auto a = extents_.begin(); a != extents_.end(); ++a) {
    for (auto b = a + 1; b != extents_.end() && b->start < a->end; ++b) {
      const auto [i, j] = std::minmax(a->leaf, b->leaf);
      if (inputs && get_equal_results(i, j)) continue;
      if (shares_memory(leaves_[i].target.host_view(), leaves_[j].target.host_view()).is(Py_True)) {
        complain("aliased_outs", name(i), name(j));
      }
    }
  }
}

// A container that stands twice in `out` has one place for two results.
void Results::check_replaced(Inputs* inputs) const {
  std::vector<std::pair<Tree::Place, size_t>> places;
  for (size_t at = 0; !out_.is_flat() && at < leaves_.size(); ++at) {
    if (!leaves_[at].out) places.emplace_back(out_.place(at), at);
  }
  std::ranges::sort(places);
  for (size_t at = 1; at < places.size(); ++at) {
    if (places[at].first != places[at - 1].first) continue;
    const size_t i = places[at - 1].second, j = places[at].second;
    if (!inputs || (*inputs)[i].origin() != (*inputs)[j].origin()) {
      complain("aliased_outs", name(i), name(j));
    }
  }
}

void Results::protect(Inputs& inputs, FunctionRef<bool(size_t)> is_in_place) {
  if (!has_out()) return;
  if (!out_.is_nested()) {
    if (!inputs[0].value)
      leaves_[0].protect(call_, inputs[0].buffer, [&] { return is_in_place(0); });
    return;
  }
  find_extents();
  for (size_t leaf = 0; leaf < inputs.size() && !extents_.empty(); ++leaf) {
    Buffer& source = inputs[leaf].buffer;
    if (inputs[leaf].value) continue;
    const auto [start, end] = source.span();
    if (start == end || end <= extents_.front().start || start >= extents_.back().reach) continue;
    auto extent = std::ranges::lower_bound(extents_, end, {}, &Extent::start);
    while (extent != extents_.begin() && (--extent)->reach > start) {
      if (extent->end > start && !(extent->leaf == leaf && is_in_place(leaf)) &&
          leaves_[extent->leaf].target.may_overlap(source)) {
        Result::detach(call_, source);
        break;
      }
    }
  }
}

void Results::allocate(const Runs& runs) {
  for (size_t number = 0; number < runs.size(); ++number) {
    const auto& members = runs[number].leaves;
    const Buffer& first = leaves_[members[0]].target;
    size_t fresh = 0, bytes = 0;
    for (size_t at : members) {
      if (!leaves_[at].out) ++fresh, bytes += leaves_[at].target.bytes();
    }
    const bool shares = fresh > 1 && first.itemsize;
    for (size_t at : members) {
      if (leaves_[at].out || !shares) leaves_[at].allocate(call_);
    }
    if (!shares) continue;
    Result whole;
    whole.target.set_dtype(first.dtype);
    whole.target.kind = first.kind;
    whole.target.shape.push_back(bytes / first.itemsize);
    whole.allocate(call_);
    size_t offset = 0;
    for (size_t at : members) {
      if (leaves_[at].out) continue;
      leaves_[at].target.carve(whole.target, offset);
      offset += leaves_[at].target.bytes();
    }
    wholes_.resize(runs.size());
    if (fresh == members.size()) wholes_[number] = whole.target;
  }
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
  nb::object tensors;
  for (size_t at = 0; at < leaves_.size(); ++at) {
    const Leaf& leaf = leaves_[at];
    if (!leaf.out) {
      if (!out_.leaf(at).is(leaf.value)) out_.replace(at, value(at));
      continue;
    }
    leaf.value ? copy_array(leaf.target.view(), leaf.value) : leaf.write_back();
    if (!leaf.is_a_tensor()) continue;
    if (!tensors) tensors = nb::list();
    nb::borrow<nb::list>(tensors).append(leaf.out);
  }
  if (tensors) mark_written(tensors);
  return nb::borrow(out_.root());
}

}  // namespace distops::python
