// broadcast and scatter, in which only the root knows the result's layout. It first sends that.

#include "comm/arguments.h"
#include "comm/blobs.h"
#include "comm/collectives.h"
#include "comm/encoding.h"
#include "comm/operands.h"

namespace distops::python {
namespace {

// Up to here a broadcast's data travels with its description.
constexpr size_t kEnclosedBytes = 4 << 10;

// For Header::expects. Other values are the hash of the layout of `out`.
constexpr uint64_t kAnything = 0, kUnsure = 1;

uint64_t hash_of(const Layout& layout) {
  Signature hash;
  layout.sign(hash);
  return hash.value() | 2;
}

uint64_t expectation_of(nb::handle out) {
  if (out.is_none()) return kAnything;
  if (Tree::is_container(out)) return kUnsure;
  Buffer view;
  view.read(out, Buffer::Use::MoveInto, [] { return std::string("out"); });
  return view.unfit(view) == Unfit::No ? hash_of(view) : kUnsure;
}

void describe(const Tree& tree, Inputs& inputs, std::string& to) {
  tree.encode(to);
  for (const Inputs::Leaf& leaf : inputs) {
    if (tree.is_nested()) put_number(to, leaf.value.is_valid());
    leaf.value ? put_data(to, leaf.value) : leaf.buffer.encode(to);
    const Inputs::Origin origin = tree.is_nested() ? leaf.origin() : Inputs::Origin();
    if (tree.is_nested()) to.append(reinterpret_cast<const char*>(&origin), sizeof(origin));
  }
}

void read_leaves(const Tree& tree, Inputs& inputs, std::string_view& from) {
  for (Inputs::Leaf& leaf : inputs) {
    if (tree.is_nested() && take_number(from)) {
      leaf.value = take_data(from);
    } else {
      leaf.buffer.decode(from);
    }
    if (tree.is_nested()) {
      from.remove_prefix(from.copy(reinterpret_cast<char*>(&leaf.remote), sizeof(leaf.remote)));
    }
  }
}

bool is_enclosed(Inputs& inputs) {
  size_t bytes = 0;
  for (const Inputs::Leaf& leaf : inputs) {
    if (leaf.buffer.on_gpu()) return false;
    bytes += leaf.buffer.bytes();
  }
  return bytes <= kEnclosedBytes;
}

void share_text(Call& call, Signature signature, std::string& text, Blobs& blobs, Sharing sharing) {
  Pieces own;
  own.next().add(text.data(), text.size());
  share_blobs(call, signature, own, blobs, sharing);
}

class Broadcast {
 public:
  Broadcast(Call& call, int root, nb::handle out)
      : call_(call), root_(root), out_(out), signature_(call.sign(-4).add(root)) {}

  nb::object send(nb::handle x) {
    const Tree tree(x, "x");
    Inputs inputs(call_, tree, {.takes_text = true});
    Results results(call_, tree, out_);
    prepare(inputs, results);
    std::string text;
    describe(tree, inputs, text);
    const size_t start = text.size();
    if (is_enclosed(inputs)) {
      Pieces all;
      all.next();
      for (const Run& run : runs_) inputs.add(run, all);
      text.resize(start + all[0].bytes);
      all[0].read(text.data() + start);
    } else {
      results.protect(inputs,
                      [&](size_t at) { return results[at].is_same_view(inputs[at].buffer); });
    }
    share_description(text, tree.is_nested() ? kAnything : hash_of(inputs[0].buffer));
    return finish(inputs, results, std::string_view(text).substr(start));
  }

  nb::object receive(nb::handle hint) {
    call_.hint = hint;
    std::string nothing;
    share_description(nothing, expectation_of(out_));
    std::string_view text = blobs_[root_].text;
    const nb::object like = Tree::decode(text);
    const Tree tree(like, "x");
    Inputs inputs(tree.size());
    read_leaves(tree, inputs, text);
    if (all_fit_ && is_enclosed(inputs)) call_.finish();
    Results results(call_, tree, out_);
    prepare(inputs, results);
    return finish(inputs, results, text);
  }

 private:
  void share_description(std::string& text, uint64_t expects) {
    const auto inspect = [&](const Headers& headers) {
      for (int rank = 0; rank < call_.size; ++rank) {
        const uint64_t theirs = headers[rank].expects;
        all_fit_ &= theirs == kAnything || theirs == headers[root_].expects;
      }
    };
    share_text(call_, signature_, text, blobs_, {root_, -1, expects, inspect});
    signature_.add(1);
  }

  void prepare(Inputs& inputs, Results& results) {
    inputs.find_runs(runs_);
    results.expect_like(inputs);
    results.check_aliases(&inputs, true);
    results.allocate(runs_);
  }

  nb::object finish(Inputs& inputs, Results& results, std::string_view enclosed) {
    const bool has_come = is_enclosed(inputs);
    if (has_come && !all_fit_) call_.agree(signature_);
    for (size_t number = 0; number < runs_.size(); ++number) {
      Pieces sources, targets;
      results.add(number, runs_[number], targets.pad(root_).next());
      if (has_come) {
        targets[root_].write(enclosed.data());
        enclosed.remove_prefix(targets[root_].bytes);
        continue;
      }
      sources.next();
      if (call_.rank == root_) inputs.add(runs_[number], sources);
      Exchange exchange{.header = {signature_.value()}, .sender = root_};
      call_.exchange(Collective::Allgather, exchange, sources, targets.pad(call_.size),
                     &inputs[runs_[number].leaves[0]].buffer);
    }
    call_.finish();
    return results.deliver();
  }

  Call& call_;
  const int root_;
  const nb::handle out_;
  Signature signature_;
  Runs runs_;
  Blobs blobs_;
  bool all_fit_ = true;  // as far as the headers tell
};

}  // namespace

nb::object broadcast(Call& call, PyObject* const* arguments) {
  const int root = as_rank(arguments[1], call.size);
  Broadcast broadcast(call, root, arguments[2]);
  return call.rank == root ? broadcast.send(arguments[0]) : broadcast.receive(arguments[0]);
}

// The root's `axis` and `counts` hold; the other ranks may leave them out.
nb::object scatter(Call& call, PyObject* const* arguments) {
  const nb::handle x = arguments[0], given_axis = arguments[2], counts = arguments[3];
  const int root = as_rank(arguments[1], call.size);
  const bool is_root = call.rank == root;
  Signature signature = call.sign(-5).add(root);
  Buffer whole;
  if (is_root) read_input(call, whole, x, Buffer::Use::Move);
  int axis = 0;
  Lengths lengths;
  std::string text;
  if (is_root) {
    axis = as_axis(given_axis, whole.ndim());
    piece_lengths(lengths, counts, whole, axis, call.size);
    whole.encode(text);
    put_number(text, axis);
    for (npy_intp length : lengths) put_number(text, length);
  }
  Blobs blobs;
  share_text(call, signature, text, blobs, {.sender = root});
  if (!is_root) {
    call.hint = x;
    std::string_view from = blobs[root].text;
    whole.decode(from);
    axis = static_cast<int>(take_number(from));
    while (!from.empty()) lengths.push_back(take_number(from));
    const int own_axis = as_axis(given_axis, whole.ndim());
    Lengths own = lengths;
    if (!counts.is_none()) piece_lengths(own, counts, whole, axis, call.size);
    if ((own_axis != 0 && own_axis != axis) || own != lengths) {
      complain("unlike_roots_cut", given_axis, counts, axis, nb::list(tuple_from(lengths)));
    }
  }

  Layout piece = whole;
  piece.shape[axis] = lengths[call.rank];
  Result result;
  result.expect(call, piece, arguments[4], Buffer::Use::MoveInto);
  Pieces sources, targets;
  if (is_root) {
    result.protect(call, whole, [&] {
      return is_slice_of(result.target, whole, axis, sum_of({lengths.data(), size_t(root)}));
    });
    sources.cut(whole, axis, lengths);
  }
  result.allocate(call);
  targets.pad(root).next().add(result.target);
  Exchange exchange{.header = {signature.add(1).value()}, .sender = root};
  call.exchange(Collective::Alltoall, exchange, sources.pad(call.size), targets.pad(call.size),
                &whole);
  call.finish();
  return result.deliver();
}

}  // namespace distops::python
