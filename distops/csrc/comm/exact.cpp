// reduce_exact. Each rank reduces its own elements to a total for each result, of a fixed size, and
// the ranks combine those. The results that this leaves open are then summed in digits.

#include "comm/adapter.h"
#include "comm/arguments.h"
#include "comm/blobs.h"
#include "comm/collectives.h"
#include "comm/numbers.h"
#include "float_mode.h"
#include "kernels/partial.h"
#include "transport/futex.h"

namespace distops::python {
namespace {

// Of all ranks' totals. Up to here every rank finishes every result, which takes one exchange.
constexpr size_t kSmallBytes = 64 << 10;
// Above that, each finishes a share of a batch. A small job's batch stays in the second-level
// cache.
constexpr size_t kShareBytes = 128 << 10, kMostBatchBytes = 4 << 20;
constexpr size_t kDigitWindowBytes = 256 << 10, kGpuBatchBytes = 32 << 20;
// A look for signals takes the GIL.
constexpr std::chrono::milliseconds kLookEvery{100};

// Each goes into the signature of its exchanges.
enum Step { kArrays = 1, kTotals, kGather, kDigits };

struct Operand {
  const Buffer &x, &target;
  uint64_t axes;
  size_t volume;      // of this rank's elements behind each result
  size_t joined = 0;  // and of all ranks'
  size_t start = 0;   // the number of its first result, among those of its run

  size_t results() const { return target.bytes() / target.itemsize; }
};

// A run's results are numbered through, so that small leaves share their exchanges.
class Operands : public std::vector<Operand> {
 public:
  void add(Operand operand) {
    operand.start = results();
    push_back(operand);
  }
  size_t results() const { return empty() ? 0 : back().start + back().results(); }

  const Operand& holding(size_t result) const {
    return std::ranges::upper_bound(*this, result, {}, &Operand::start)[-1];
  }
  // Calls visit(operand, first, count) for each one's part in a stretch of results.
  void each(size_t first, size_t count, auto visit) const {
    for (const size_t end = first + count; first < end; first += count) {
      const Operand& operand = holding(first);
      count = std::min(end, operand.start + operand.results()) - first;
      visit(operand, first, count);
    }
  }
};

class OnHost {
 public:
  OnHost(Call& call, Signature signature, ReduceOp op, Operands& operands, const Piece& target)
      : call_(call),
        signature_(signature),
        operands_(operands),
        target_(target),
        reducer_(*exact_reducer_finder()(*operands[0].x.code, op, SIZE_MAX)),
        size_(call.size),
        item_(operands[0].x.itemsize),
        total_(reducer_.accumulator_bytes),
        is_small_(operands.results() * total_ * size_ <= kSmallBytes),
        batch_(
            std::min(operands.results(), std::min(kShareBytes * size_, kMostBatchBytes) / total_)),
        volume_bytes_(round_up(operands.size() * sizeof(size_t), kAlignment)),
        message_bytes_(volume_bytes_ + is_small_ * round_up(batch_ * total_, kAlignment)) {
    const size_t totals = is_small_ ? 0 : round_up((batch_ + size_) * total_, kAlignment);
    scratch_.allocate(size_ * message_bytes_ + 2 * totals + batch_ * item_ + kAlignment);
    messages_ = reinterpret_cast<char*>(
        round_up(reinterpret_cast<uintptr_t>(scratch_.text.data()), kAlignment));
    own_ = is_small_ ? message(call.rank) + volume_bytes_ : messages_ + size_ * message_bytes_;
    received_ = own_ + totals;
    results_ = messages_ + size_ * message_bytes_ + 2 * totals;
  }

  void run() {
    size_t work = 0;
    for (const Operand& operand : operands_) work += operand.x.bytes() + operand.target.bytes();
    const Call::WithoutGil without_gil(call_, work);
    if (is_small_) reduce_own(0, batch_);
    share_volumes();
    Clock::time_point looked = Clock::now();
    for (size_t first = 0; first < operands_.results(); first += batch_) {
      if (first && Clock::now() > looked + kLookEvery) call_.check_signals(), looked = Clock::now();
      const size_t count = std::min(batch_, operands_.results() - first);
      if (is_small_) {
        finish(0, count, results_, [&](size_t rank) { return message(rank) + volume_bytes_; });
      } else {
        reduce_own(first, count);
        finish_by_shares(first, count);
      }
      if (reducer_.settler) settle(*reducer_.settler, first, count);
      target_.part({first * item_, count * item_}).write(results_);
    }
  }

 private:
  static constexpr size_t kAlignment = 16;

  // A rank's volume of each operand, and then its totals if they are small.
  char* message(size_t rank) const { return messages_ + rank * message_bytes_; }
  size_t& volume(size_t rank, const Operand& operand) const {
    return reinterpret_cast<size_t*>(message(rank))[&operand - operands_.data()];
  }

  PartialReduction partial(const Operand& operand) const {
    const Buffer& x = operand.x;
    uintptr_t places = reinterpret_cast<uintptr_t>(x.data);
    for (npy_intp stride : x.strides) places |= stride;
    const bool is_aligned = places % std::min<size_t>(item_, 8) == 0;
    return {reducer_, {x.data, *x.code, x.shape, x.strides, false, is_aligned}, operand.axes};
  }

  void reduce_own(size_t batch_start, size_t batch_length) {
    operands_.each(batch_start, batch_length, [&](const Operand& it, size_t first, size_t count) {
      char* const room = own_ + (first - batch_start) * total_;
      if (!it.volume) return void(std::memset(room, 0, count * total_));
      partial(it).totals(first - it.start, count, room);
    });
  }

  void share_volumes() {
    for (const Operand& operand : operands_) volume(call_.rank, operand) = operand.volume;
    allgather(messages_, size_ * message_bytes_, message_bytes_);
    for (Operand& operand : operands_) {
      for (size_t rank = 0; rank < size_; ++rank) operand.joined += volume(rank, operand);
    }
  }

  void finish_by_shares(size_t first, size_t count) {
    const size_t width = (count + size_ - 1) / size_, me = call_.rank;
    const auto [own_first, own_count] = nth_range(count, width, me);
    char* const own_share = own_ + own_first * total_;
    const auto totals_from = [&](size_t rank) {
      return rank == me ? own_share : received_ + rank * width * total_;
    };
    Pieces sources, targets;
    for (size_t rank = 0; rank < size_; ++rank) {
      const auto [their_first, their_count] = nth_range(count, width, rank);
      sources.next(), targets.next();
      if (rank == me) continue;
      sources.add(own_ + their_first * total_, their_count * total_, scratch_.object);
      targets.add(totals_from(rank), own_count * total_, scratch_.object);
    }
    Exchange exchange{.header = {signature_.add(kTotals).value()}};
    call_.exchange(Collective::Alltoall, exchange, sources, targets);
    finish(first + own_first, own_count, results_ + own_first * item_, totals_from);
    allgather(results_, count * item_, width * item_);
  }

  // In rank order, so that all ranks that finish a result agree on whether it is open.
  void finish(size_t start, size_t length, char* results, auto totals_from) const {
    const StandardFloatMode mode;
    operands_.each(start, length, [&](const Operand& it, size_t first, size_t count) {
      char *totals = nullptr, *const to = results + (first - start) * item_;
      for (size_t rank = 0; rank < size_; ++rank) {
        if (!volume(rank, it)) continue;
        char* const next = totals_from(rank) + (first - start) * total_;
        totals ? reducer_.combine(totals, next, count) : void(totals = next);
      }
      totals ? reducer_.finish(to, totals, count, it.joined)
             : void(std::memset(to, 0, count * item_));
    });
  }

  void settle(const Settler& settler, size_t first, size_t count) {
    const size_t bytes = settler.digit_bytes, window = kDigitWindowBytes / bytes;
    for (size_t at = settler.find_open(results_, 0, count); at < count;) {
      std::vector<size_t> open;
      for (; at < count && open.size() < window; at = settler.find_open(results_, at + 1, count))
        open.push_back(at);
      std::vector<int64_t> words(open.size() * bytes / sizeof(int64_t));
      char* const digits = reinterpret_cast<char*>(words.data());
      for (size_t i = 0; i < open.size(); ++i) {
        const Operand& it = operands_.holding(first + open[i]);
        if (it.volume) partial(it).add_digits(first + open[i] - it.start, digits + i * bytes);
      }
      Pieces pieces;
      pieces.next().add(digits, open.size() * bytes);
      Exchange exchange{.header = {signature_.add(kDigits).value()},
                        .dtype = DType::Int64,
                        .fold = loops().find_fold(DType::Int64, ReduceOp::Sum)};
      call_.exchange(Collective::Allreduce, exchange, pieces, pieces);
      for (size_t i = 0; i < open.size(); ++i) {
        settler.round(results_ + open[i] * item_, digits + i * bytes,
                      operands_.holding(first + open[i]).joined);
      }
    }
  }

  // In place, of a piece of `width` bytes from each rank, as far as they reach.
  void allgather(char* all, size_t bytes, size_t width) {
    Pieces source, targets;
    for (size_t rank = 0; rank < size_; ++rank) {
      const Range piece = nth_range(bytes, width, rank);
      targets.next().add(all + piece.at, piece.bytes, scratch_.object);
    }
    source.next().add(targets[call_.rank].data, targets[call_.rank].bytes, scratch_.object);
    Exchange exchange{.header = {signature_.add(kGather).value()}};
    call_.exchange(Collective::Allgather, exchange, source, targets);
  }

  Call& call_;
  Signature signature_;
  Operands& operands_;
  const Piece& target_;
  const Reducer& reducer_;
  const size_t size_, item_, total_;  // the ranks, and the bytes of a result and of its total
  const bool is_small_;
  const size_t batch_, volume_bytes_, message_bytes_;
  Blob scratch_;
  char *messages_, *own_, *received_, *results_;
};

// The host could not learn which results are open without waiting for the stream, so all are summed
// in digits.
void run_on_gpu(Call& call, Signature signature, ReduceOp op, Operands& operands) {
  constexpr char kModule[] = "distops.kernels.cuda.exact";
  static Imported digit_bytes(kModule, "digit_bytes"), digits_of(kModule, "digits_of"),
      round_digits(kModule, "round_digits");
  std::vector<size_t> own, all(operands.size() * call.size);
  for (const Operand& operand : operands) own.push_back(operand.volume);
  call.share(signature, own.data(), all.data(), own.size() * sizeof(size_t));
  for (size_t at = 0; at < all.size(); ++at) operands[at % own.size()].joined += all[at];

  const size_t batch = kGpuBatchBytes / nb::cast<size_t>(digit_bytes(operands[0].x.owner));
  for (size_t start = 0; start < operands.results(); start += batch) {
    nb::list inputs, outputs;
    operands.each(
        start, std::min(batch, operands.results() - start),
        [&](const Operand& it, size_t first, size_t count) {
          inputs.append(nb::make_tuple(it.x.owner, it.axes, first - it.start, count));
          outputs.append(nb::make_tuple(it.target.owner, it.joined, first - it.start, count));
        });
    Buffer digits;
    digits.read(digits_of(inputs), Buffer::Use::Reduce, name_x);
    Pieces pieces;
    pieces.next().add(digits);
    Exchange exchange{.header = {signature.add(kDigits).value()}, .dtype = DType::Int64};
    call.exchange(Collective::Allreduce, exchange, pieces, pieces, &digits);
    round_digits(digits.owner, outputs, operation_for(op));
  }
}

// Returns a leaf's result's layout, and signs what must be equal of the leaf on all ranks.
Layout reduced(const Layout& x, int dim, Signature& signature) {
  Layout result = x;
  result.shape.clear();
  for (int at = 0; dim >= 0 && at < x.ndim(); ++at) {
    if (at != dim) result.shape.push_back(x.shape[at]);
  }
  if (result.kind == Kind::Array && !result.ndim()) result.kind = Kind::Scalar;
  result.sign(signature.add(dim).add(x.ndim() == 0));
  return result;
}

}  // namespace

nb::object reduce_exact(Call& call, PyObject* const* arguments) {
  // Its import also sets the number of the kernels' threads.
  static OpReader as_exact_op("distops.kernels.reduce", "as_exact_reduction");
  const nb::handle given_dim = arguments[1], out = arguments[3];
  const ReduceOp op = as_exact_op(arguments[2]);
  const Tree tree(arguments[0], "x");
  Inputs inputs(call, tree, {.use = Buffer::Use::Reduce, .counts_bools = true});
  Signature signature = call.sign(static_cast<int>(op)).add(tree.structure());
  SmallVector<int, 8> dims(inputs.size(), -1);
  std::vector<Layout> layouts(inputs.size());
  for (size_t at = 0; at < inputs.size(); ++at) {
    const Buffer& x = inputs[at].buffer;
    if (!inputs[at].value) {
      const auto label = [&] { return tree.name(at); };
      fold_for(x, op, label);
      if (!given_dim.is_none()) dims[at] = as_axis(given_dim, x.ndim(), "dim", label);
    }
    if (inputs[at].value || is_number(x)) {
      sign_leaf(signature, inputs[at]);
    } else {
      layouts[at] = reduced(x, dims[at], signature);
    }
  }
  const bool has_agreed = NumberCall{call, signature, inputs, !out.is_none()}.fold_exactly(op);
  signature.add(kArrays);
  Runs runs;
  inputs.find_runs(runs);
  if (runs.empty() && has_agreed) call.finish();

  Results results(call, tree, out, Buffer::Use::ReduceInto);
  for (size_t at = 0; at < inputs.size(); ++at) {
    inputs[at].value ? results.expect_value(at, inputs[at].value) : results.expect(at, layouts[at]);
  }
  results.check_aliases(&inputs, false);
  results.protect(inputs, [](size_t) { return false; });
  results.allocate(runs);
  if (runs.empty() && !has_agreed) call.agree(signature);

  SmallVector<size_t, 1> empty;
  for (size_t number = 0; number < runs.size(); ++number) {
    Operands operands;
    for (size_t at : runs[number].leaves) {
      const Buffer& x = inputs[at].buffer;
      const bool is_whole = dims[at] < 0;
      operands.add({x, results[at], is_whole ? ~uint64_t{0} : uint64_t{1} << dims[at],
                    is_whole ? x.bytes() / x.itemsize : x.shape[dims[at]]});
    }
    if (operands[0].x.on_gpu()) {
      run_on_gpu(call, signature.add(number), op, operands);
    } else {
      Pieces targets;
      results.add(number, runs[number], targets.next());
      OnHost(call, signature.add(number), op, operands, targets[0]).run();
    }
    for (size_t i = 0; i < operands.size(); ++i) {
      if (!operands[i].joined) empty.push_back(runs[number].leaves[i]);
    }
  }
  call.finish();
  for (size_t at : empty) fill_with_empty_value(results[at], op);
  return results.deliver();
}

}  // namespace distops::python
