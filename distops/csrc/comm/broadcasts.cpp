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

// For Header::expects. Other values are the hash of a layout: that of `out`, or the root's.
constexpr uint64_t kAnything = 0, kUnsure = 4;
// The root adds one if it sends its array without a description, or enclosed in it.
constexpr uint64_t kIsData = 1, kIsEnclosed = 2, kFlags = 3;

uint64_t hash_of(const Layout& layout) {
  Signature hash;
  layout.sign(hash);
  return hash.value() << 4 | 8;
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
      from.remove_prefix(from.copy(reinterpret_cast<char*>(&leaf.known), sizeof(leaf.known)));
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

class Broadcast {
 public:
  Broadcast(Call& call, int root, nb::handle out)
      : call_(call), root_(root), out_(out), signature_(call.sign(-4).add(root)) {}

  // A root that has an `out` expects that all have, and that none needs a description.
  nb::object send(nb::handle x) {
    if (out_.is_none() || Tree::is_container(x) || Tree::is_container(out_))
      return describe_and_send(x);
    Buffer source;
    read_input(call_, source, x, Buffer::Use::Move);
    if (source.on_gpu()) return describe_and_send(x);
    Result result;
    result.expect_like(call_, source, out_, Buffer::Use::MoveInto);
    const bool is_in_place = result.target.is_same_view(source);
    result.protect(call_, source, [&] { return is_in_place; });
    result.allocate(call_);
    Pieces own;
    if (!is_in_place || result.indirect) targets_.pad(root_).next().add(result.target);
    share(own.next().add(source), hash_of(source) | kIsData);
    return has_data_ ? deliver(result) : describe_and_send(x);
  }

  nb::object receive(nb::handle hint) {
    Result result;
    const bool is_ready = result.foresee(out_);
    const uint64_t expects = is_ready         ? hash_of(result.target)
                             : out_.is_none() ? kAnything
                                              : kUnsure;
    if (is_ready) targets_.pad(root_).next().add(result.target);
    Pieces nothing;
    nothing.next();
    do {
      share(nothing, expects);
    } while (!has_data_ && blobs_.empty());
    return has_data_ ? deliver(result) : receive_described(hint);
  }

 private:
  [[gnu::noinline]] nb::object describe_and_send(nb::handle x) {
    const Tree tree(x, "x");
    Inputs inputs(call_, tree, {.takes_text = true});
    Results results(call_, tree, out_);
    prepare(inputs, results);
    std::string text;
    describe(tree, inputs, text);
    const size_t start = text.size();
    if (is_enclosed_) {
      Pieces all;
      all.next();
      for (const Run& run : runs_) inputs.add(run, all);
      text.resize(start + all[0].bytes);
      all[0].read(text.data() + start);
    } else {
      results.protect(inputs,
                      [&](size_t at) { return results[at].is_same_view(inputs[at].buffer); });
    }
    Pieces own;
    share(own.next().add(text.data(), text.size()),
          (tree.is_nested() ? kAnything : hash_of(inputs[0].buffer)) | is_enclosed_ * kIsEnclosed);
    return finish(inputs, results, std::string_view(text).substr(start));
  }

  [[gnu::noinline]] nb::object receive_described(nb::handle hint) {
    call_.hint = hint;
    std::string_view text = blobs_[root_].text;
    const nb::object like = Tree::decode(text);
    const Tree tree(like, "x");
    Inputs inputs(tree.size());
    read_leaves(tree, inputs, text);
    Results results(call_, tree, out_);
    prepare(inputs, results);
    return finish(inputs, results, text);
  }

  void share(const Pieces& own, uint64_t expects) {
    const auto inspect = [&](const Headers& headers, Exchange& exchange) -> std::optional<bool> {
      const bool is_data = headers[root_].expects & kIsData;
      all_fit_ = true;
      for (int rank = 0; rank < call_.size; ++rank) {
        const uint64_t theirs = headers[rank].expects;
        all_fit_ &=
            (theirs == kAnything && !is_data) || (theirs ^ headers[root_].expects) <= kFlags;
      }
      is_last_ = all_fit_ && headers[root_].expects & kIsEnclosed;
      if (!is_data) return std::nullopt;
      exchange.targets = targets_.pad(call_.size);
      return has_data_ = all_fit_;
    };
    share_blobs(call_, signature_, own, blobs_, {root_, -1, expects, inspect});
    signature_.add(1);
    if (is_last_) call_.finish();
  }

  nb::object deliver(const Result& result) {
    call_.finish();
    return result.deliver();
  }

  void prepare(Inputs& inputs, Results& results) {
    is_enclosed_ = is_enclosed(inputs);
    inputs.find_runs(runs_);
    results.expect_like(inputs);
    results.check_aliases(&inputs, true);
    results.allocate(runs_);
  }

  nb::object finish(Inputs& inputs, Results& results, std::string_view enclosed) {
    if (is_enclosed_ && !all_fit_) call_.agree(signature_);
    for (size_t number = 0; number < runs_.size(); ++number) {
      Pieces sources, targets;
      results.add(number, runs_[number], targets.pad(root_).next());
      if (is_enclosed_) {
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
  Pieces targets_;  // for data that comes without a description
  bool has_data_ = false, is_enclosed_ = false, is_last_ = false;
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
  Pieces own;
  share_blobs(call, signature, own.next().add(text.data(), text.size()), blobs, {.sender = root});
  if (!is_root) {
    call.hint = x;
    std::string_view from = blobs[root].text;
    whole.decode(from);
    axis = static_cast<int>(take_number(from));
    while (!from.empty()) lengths.push_back(take_number(from));
    const int own_axis = as_axis(given_axis, whole.ndim());
    Lengths asked = lengths;
    if (!counts.is_none()) piece_lengths(asked, counts, whole, axis, call.size);
    if ((own_axis != 0 && own_axis != axis) || asked != lengths) {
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
