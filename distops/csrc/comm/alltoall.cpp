// alltoall. An array that is cut evenly takes one exchange. Otherwise the ranks first tell each
// other the lengths, or of a list the shapes.

#include "comm/arguments.h"
#include "comm/blobs.h"
#include "comm/collectives.h"
#include "comm/encoding.h"
#include "comm/numbers.h"

namespace distops::python {
namespace {

// For Header::expects, beside a Guess: this rank is sending its lengths, and no data.
constexpr uint64_t kSendsLengths = UINT64_MAX;

nb::object swap_rows(Call& call, nb::handle given, nb::handle counts, nb::handle out) {
  Buffer x;
  read_input(call, x, given, Buffer::Use::Move);
  if (x.ndim() == 0) complain("nothing_to_cut");
  Lengths sent, received(call.size);
  piece_lengths(sent, counts, x, 0, call.size);
  Signature signature = call.sign(-6);
  x.sign(signature, 0);
  const size_t unit = x.bytes(0);
  Result result;
  bool in_place = false;
  const auto prepare = [&](Pieces& targets) {
    Layout joined = x;
    joined.shape[0] = sum_of(received);
    result.expect(call, joined, out, Buffer::Use::MoveInto);
    result.protect(call, x,
                   [&] { return in_place = sent == received && result.target.is_same_view(x); });
    result.allocate(call);
    targets.cut(result.target, 0, received);
  };

  const bool is_even = unit && !x.on_gpu() && std::ranges::count(sent, sent[0]) == call.size;
  bool knows_lengths = true;
  {
    Pieces sources, targets;
    if (is_even) sources.cut(x, 0, sent);
    for (int rank = 0; !is_even && rank < call.size; ++rank) {
      sources.next().add(reinterpret_cast<char*>(&sent[rank]), sizeof(npy_intp));
      targets.next().add(reinterpret_cast<char*>(&received[rank]), sizeof(npy_intp));
    }
    Exchange exchange{
        .header = {signature.value(), 0, is_even ? Guess::of(result, out, x, 0) : kSendsLengths}};
    const auto settle = [&](const Headers& headers) {
      for (int rank = 0; rank < call.size; ++rank) {
        knows_lengths &= (headers[rank].expects != kSendsLengths) == is_even;
        if (is_even) received[rank] = headers[rank].bytes / unit;
      }
      if (!is_even || !knows_lengths) return knows_lengths;
      if (!Guess::all_hold(headers, call.size, sum_of(received), unit)) return false;
      call.caller.hold_gil();
      prepare(targets);
      exchange.targets = targets;
      return true;
    };
    exchange.settle = settle;
    if (call.exchange(Collective::Alltoall, exchange, sources, targets) && is_even) {
      call.finish();
      return result.deliver();
    }
  }
  if (!knows_lengths) swap_lengths(call, signature.add(1), sent, received);
  Pieces sources, targets;
  prepare(targets);
  sources.cut(x, 0, sent);
  Exchange exchange{.header = {signature.add(2).value()}, .in_place = in_place};
  call.exchange(Collective::Alltoall, exchange, sources, targets, &x);
  call.finish();
  return result.deliver();
}

nb::object swap_blocks(Call& call, nb::handle given, nb::handle counts, nb::handle out) {
  if (!counts.is_none()) complain("list_with_counts");
  const nb::object items = checked(PySequence_List(given.ptr()));
  if (nb::len(items) != static_cast<size_t>(call.size)) {
    complain("not_one_for_each_rank", "x", nb::len(items), call.size);
  }
  const Tree tree(items, "x");
  for (int rank = 0; rank < call.size; ++rank) {
    const nb::handle item = PyList_GET_ITEM(items.ptr(), rank);
    if (item.is_none() || Tree::is_container(item)) complain("no_block", rank, item);
  }
  Inputs inputs(call, tree, {});
  const Buffer& first = inputs[0].buffer;
  const auto all_are = [&](auto test) {
    return std::ranges::all_of(inputs, [&](const Inputs::Leaf& leaf) { return test(leaf.buffer); });
  };
  const bool has_numbers = all_are(is_number);
  // Among this rank's own, only Python's ints can become floats.
  if (has_numbers && !all_are([](const Buffer& it) { return it.code == DType::Int64; }) &&
      !all_are(
          [](const Buffer& it) { return it.code == DType::Float64 || it.kind == Kind::Number; })) {
    complain("ints_beside_floats");
  }
  if (!has_numbers && !all_are([&](const Buffer& block) {
        return block.has_dtype_of(first) && block.on_gpu() == first.on_gpu();
      })) {
    complain("blocks_differ", items);
  }
  Results results(call, tree, out);

  // Only if all ranks have numbers may their types differ, so each also learns the others' dtypes.
  std::vector<std::string> texts(call.size);
  Pieces descriptions;
  for (int rank = 0; rank < call.size; ++rank) {
    put_number(texts[rank], has_numbers);
    inputs[rank].buffer.encode(texts[rank]);
    descriptions.next().add(texts[rank].data(), texts[rank].size());
  }
  Signature signature = call.sign(-7).add(first.on_gpu());
  Blobs blobs;
  swap_blobs(call, signature, descriptions, blobs);
  std::vector<Layout> layouts(call.size);
  bool all_have_numbers = true;
  for (int rank = 0; rank < call.size; ++rank) {
    std::string_view text = blobs[rank].text;
    all_have_numbers &= take_number(text);
    layouts[rank].decode(text);
    layouts[rank].kind = first.kind;
  }
  signature.add(2);
  if (all_have_numbers) {
    NumberCall{call, signature, inputs, false}.transpose();
    results.expect_like(inputs);
    results.check_aliases(nullptr, false);
    call.agree(signature.add(3));
    call.finish();
    return results.deliver();
  }
  if (!all_are([&](const Buffer& block) { return block.has_dtype_of(first); })) {
    complain("blocks_differ", items);
  }
  Layout dtype_only = first;
  dtype_only.shape.clear();
  dtype_only.sign(signature);
  // A peer whose dtype differs is caught by the next exchange, and not blamed on `out`.
  for (int rank = 0; rank < call.size; ++rank) {
    layouts[rank].set_dtype(first.dtype);
    results.expect(rank, layouts[rank]);
  }
  results.check_aliases(nullptr, false);
  results.protect(inputs, [](size_t) { return false; });
  Runs runs;
  inputs.find_runs(runs);
  results.allocate(runs);
  Pieces sources, targets;
  for (int rank = 0; rank < call.size; ++rank) {
    sources.next().add(inputs[rank].buffer);
    targets.next().add(results[rank]);
  }
  Exchange exchange{.header = {signature.value()}};
  call.exchange(Collective::Alltoall, exchange, sources, targets, &first);
  call.finish();
  return results.deliver();
}

}  // namespace

nb::object alltoall(Call& call, PyObject* const* arguments) {
  const bool is_list = PyList_Check(arguments[0]) || PyTuple_Check(arguments[0]);
  return (is_list ? swap_blocks : swap_rows)(call, arguments[0], arguments[1], arguments[2]);
}

}  // namespace distops::python
