// MPI's collectives on buffers, as the communicator's of placed.h.

#include "comm/collectives.h"
#include "comm/interruption.h"
#include "comm/placed.h"
#include "mpi4py/declared.h"

namespace distops::python {
namespace {

using Verb = Declared::Verb;
using Form = Spec::Form;
using Block = Spec::Block;

constexpr size_t kMostMerged = 64, kMergedBytes = 16 << 10;

// A call whose arguments have been read.
class Plan {
 public:
  Plan(const Declared& method, const Communicator& comm, PyObject* const* arguments)
      : verb_(method.verb),
        rank_(comm.rank),
        size_(comm.size),
        sent_(verb_ == Verb::Bcast ? "buf" : "sendbuf", Memory::Use::Read, lasts(method)),
        received_(verb_ == Verb::Bcast ? "buf" : "recvbuf", Memory::Use::Write, lasts(method)),
        is_queued_(lasts(method)) {
    if (verb_ == Verb::Barrier) return;
    verb_ < Verb::Reduce ? read_move(method.form, arguments) : read_reduction(arguments);
    if (overlap(sent_, received_)) refuse("aliased");
  }

  size_t bytes() const { return std::max(sent_.memory.bytes, received_.memory.bytes); }

  nb::object run(Call& call) {
    const auto explain = [&] { return describe(); };
    call.explain = explain;
    if (number) call.also_sign(number);
    verb_ == Verb::Barrier ? void(barrier(call, nullptr))
    : verb_ < Verb::Reduce ? move(call)
                           : fold(call);
    return nb::none();
  }

  uint64_t number = 0;  // of a persistent one, since ranks might start two in different orders

 private:
  static bool lasts(const Declared& method) { return method.timing != Declared::Timing::Blocking; }

  void read_root(nb::handle root) {
    const intptr_t given = as_int(root);
    if (given < 0 || given >= size_) refuse("bad_root", given, size_);
    root_ = given;
  }

  void read_move(Form form, PyObject* const* arguments) {
    if (verb_ == Verb::Bcast) {
      read_root(arguments[1]);
      return (rank_ == root_ ? sent_ : received_).read(arguments[0]);
    }
    const nb::handle sendbuf = arguments[0], recvbuf = arguments[1];
    if (verb_ == Verb::Gather || verb_ == Verb::Scatter) read_root(arguments[2]);
    const bool has_blocks = root_ < 0 || root_ == rank_;
    if (verb_ == Verb::Scatter) {
      if (has_blocks) sent_.read(sendbuf, form, size_);
      if (!has_blocks || !is_in_place(recvbuf)) received_.read(recvbuf);
      return;
    }
    if (has_blocks) received_.read(recvbuf, form, size_);
    if (has_blocks && is_in_place(sendbuf)) return;
    sent_.read(sendbuf, verb_ == Verb::Alltoall ? form : Form::Whole, size_);
  }

  void move(Call& call) const {
    const bool is_alltoall = verb_ == Verb::Scatter || verb_ == Verb::Alltoall;
    const bool has_sender = verb_ == Verb::Bcast || verb_ == Verb::Scatter;
    PlacedMove move(call, is_alltoall ? Collective::Alltoall : Collective::Allgather,
                    has_sender ? root_ : -1, has_sender ? -1 : root_);
    const bool in_place = sent_.empty() && !has_sender;
    const Spec& from = in_place ? received_ : sent_;
    for (int at = 0; at < std::ssize(from.blocks); ++at) {
      const Block& block = from.blocks[at];
      if (in_place && !is_alltoall && at != rank_) continue;
      const bool stays = verb_ == Verb::Scatter && received_.empty() && at == rank_;
      stays ? void(move.source(0, 0))
            : from.add_to(move.source(block.bytes(), block.type()), block);
    }
    if (has_sender) move.skip_targets(root_);
    for (const Block& block : received_.blocks) {
      received_.add_to(move.target(block.bytes(), block.type()), block);
    }
    move.run(in_place && is_alltoall);
  }

  void read_reduction(PyObject* const* arguments) {
    const nb::handle sendbuf = arguments[0], recvbuf = arguments[1];
    if (verb_ == Verb::Reduce) read_root(arguments[3]);
    const bool receives = root_ < 0 || root_ == rank_, in_place = receives && is_in_place(sendbuf);
    const Form form = verb_ == Verb::ReduceScatterBlock ? Form::Even : Form::Whole;
    if (receives) received_.read(recvbuf, in_place ? form : Form::Whole, size_);
    if (!in_place) sent_.read(sendbuf, form, size_);
    const Block& first = operands().blocks[0];
    if (receives && !in_place) {
      const Block& result = received_.blocks[0];
      if (first.map != result.map ||
          (verb_ != Verb::ReduceScatter && first.count != result.count)) {
        refuse("unlike_buffers", sent_.describe()[0], received_.describe()[0]);
      }
    }
    if (verb_ == Verb::ReduceScatterBlock) counts_ = Indices(size_, first.count);
    if (verb_ == Verb::ReduceScatter && (in_place || arguments[2] != Py_None)) {
      read_indices(counts_, arguments[2], size_, "recvcounts");
      check_counts(counts_);
    }
    read_op(arguments[verb_ == Verb::ReduceScatter ? 3 : 2]);
  }

  void read_op(nb::handle op) {
    static Name folds("_folds"), fold_for("_fold_for");
    static Imported op_class("distops.MPI.ops", "Op");
    if (!PyObject_TypeCheck(op.ptr(), reinterpret_cast<PyTypeObject*>(op_class.get().ptr()))) {
      refuse("no_op", op);
    }
    op_ = nb::borrow(PyDict_GetItem(folds.of(op).ptr(), operands().maps.ptr()));
    if (!op_) op_ = fold_for(op, operands().datatype);
    native_ = as_op(op_);
  }

  const Spec& operands() const { return sent_.empty() ? received_ : sent_; }

  void check_counts(const Indices& counts) const {
    intptr_t rest = operands().blocks[0].count;
    for (intptr_t count : counts) rest = count < 0 || rest < 0 ? -1 : rest - count;
    if (rest || (!sent_.empty() && size_t(counts[rank_]) != received_.blocks[0].count)) {
      refuse("bad_recvcounts", tuple_from(counts), operands().blocks[0].count,
             received_.blocks[0].count);
    }
  }

  bool scatters() const {
    return verb_ == Verb::ReduceScatter || verb_ == Verb::ReduceScatterBlock;
  }
  // In all the blocks of the operands, which lie one after the other.
  size_t count() const { return operands().blocks[0].count * operands().blocks.size(); }

  void fold(Call& call) {
    if (std::exchange(is_folded_, false)) return call.finish();
    Indices counts = counts_;
    if (scatters() && counts.empty()) {
      counts = Indices(size_);
      call.share(call.sign(-12), &received_.blocks[0].count, counts.data(), sizeof(intptr_t));
      check_counts(counts);
    }
    native_ ? fold_natively(call, counts) : fold_by_function(call, counts);
  }

  static void add_elements(Pieces& pieces, const Spec& spec, size_t first, size_t count) {
    const size_t size = spec.blocks[0].map->size;
    char* const data = spec.blocks[0].data + first * size;
    if (reinterpret_cast<uintptr_t>(data) & (std::min<size_t>(size, 8) - 1)) {
      pieces.add_parts([&](Scattered& parts) { parts.add(data, count * size); });  // are copied
    } else {
      pieces.add(data, count * size, spec.memory.owner);
    }
  }

  void fold_natively(Call& call, const Indices& counts) {
    Pieces sources, target;
    target.next();
    Exchange exchange{
        .header = {}, .dtype = dtype(), .op = *native_, .exclusive = verb_ == Verb::Exscan};
    if (!scatters()) {
      add_elements(sources.pad(root_).next(), operands(), 0, count());
      if (!received_.empty()) add_elements(target, received_, 0, count());
      if (verb_ == Verb::Allreduce) return allreduce(call, exchange, sources, target);
      root_ < 0
          ? placed_fold(call, Collective::Scan, exchange, sources, target)
          : placed_fold(call, Collective::ReduceScatter, exchange, sources.pad(size_), target);
      return call.finish();
    }
    size_t first = 0;
    for (size_t count : counts)
      add_elements(sources.next(), operands(), std::exchange(first, first + count), count);
    add_elements(target, received_, 0, counts[rank_]);
    // In place, the result goes where the first ranks' operands lie.
    Pieces apart;
    const nb::object room = sent_.empty() && rank_ ? new_bytes(target[0].bytes) : nb::object();
    if (room) apart.next().add(data_of(room), target[0].bytes, room);
    placed_fold(call, Collective::ReduceScatter, exchange, sources, room ? apart : target);
    call.finish();
    if (room) target[0].write(data_of(room));
  }

  // Small ones that are queued behind this one go in one more exchange, if all ranks have the same.
  void allreduce(Call& call, const Exchange& exchange, const Pieces& source, const Pieces& target) {
    SmallVector<std::pair<nb::object, Plan*>, 8> later;
    Signature wish;
    size_t bytes = 0;
    if (is_queued_ && call.comm.link && call.comm.link->transport->folds_in_rank_order()) {
      call.comm.queue.look_ahead([&](const Request& request) {
        Plan* const plan = static_cast<Plan*>(request.plan);
        if (!plan || plan->verb_ != verb_ || plan->native_ != native_ || plan->dtype() != dtype() ||
            later.size() == kMostMerged ||
            (bytes += plan->operands().blocks[0].bytes()) > kMergedBytes) {
          return false;
        }
        wish.add(plan->count()).add(plan->number);
        later.emplace_back(request.function, plan);
        return true;
      });
    }
    const uint64_t own = later.size() > 1 ? wish.value() | 1 : 0;
    if (placed_fold(call, Collective::Allreduce, exchange, source, target, own) && own) {
      Pieces sources, targets;
      sources.next(), targets.next();
      for (const auto& [held, plan] : later) {
        add_elements(sources, plan->operands(), 0, plan->count());
        add_elements(targets, plan->received_, 0, plan->count());
      }
      placed_fold(call, Collective::Allreduce, exchange, sources, targets);
      for (const auto& [held, plan] : later) plan->is_folded_ = true;
    }
    call.finish();
  }

  DType dtype() const { return *operands().blocks[0].map->dtype; }

  // The communicator's own reductions give it the packed bytes.
  void fold_by_function(Call& call, Indices counts) const {
    const auto packed = [](const Spec& spec, size_t count, Pieces& place) {
      spec.blocks[0].map->add_to(place.next(), spec.blocks[0].data, count, spec.memory.owner);
      const nb::object array = new_bytes(place[0].bytes);
      place[0].read(data_of(array));
      return array;
    };
    Pieces source, target;
    const nb::object x = packed(operands(), count(), source);
    const nb::object out = received_.empty()
                               ? nb::none()
                               : packed(received_, scatters() ? counts[rank_] : count(), target);
    const auto make = [&](auto collective, auto... given) {
      PyObject* const arguments[] = {x.ptr(), op_.ptr(), nb::handle(given).ptr()..., out.ptr()};
      collective(call, arguments);
    };
    if (scatters()) {
      for (intptr_t& count : counts) count *= operands().blocks[0].map->size;
      make(reduce_scatter, nb::int_(0), tuple_from(counts));
    } else if (verb_ == Verb::Allreduce) {
      make(python::allreduce);
    } else {
      root_ < 0 ? make(scan, nb::bool_(verb_ == Verb::Exscan)) : make(reduce, nb::int_(root_));
    }
    if (!target.empty()) target[0].write(data_of(out));
  }

  nb::object describe() const {
    static Imported facts("distops.MPI.complaints", "facts_of");
    return facts(sent_.describe(), received_.describe(), tuple_from(counts_),
                 op_ ? op_ : nb::none(), root_, number);
  }

  const Verb verb_;
  const int rank_, size_;
  int root_ = -1;
  Spec sent_, received_;  // an empty one is not this rank's to give, or is in place
  Indices counts_;
  nb::object op_;
  std::optional<ReduceOp> native_;  // unless `op_` is a function
  const bool is_queued_;
  bool is_folded_ = false;  // by the call before it
};

nb::object planned(const Declared& method, Communicator& comm, std::unique_ptr<Plan> plan,
                   nb::handle first) {
  return closure(
      [&method, self = nb::borrow(comm.self()), plan = std::move(plan), first = nb::borrow(first)] {
        return Communicator::of(self).run(method, nullptr, first, false,
                                          [&](Call& call) { return plan->run(call); });
      });
}

// The peers count on a call that this rank cannot make.
void submit_refusal(const Declared& method, Communicator& comm, nb::handle error) {
  static Imported copy("copy", "copy");
  const auto refusal = [&method, self = nb::borrow(comm.self()), error = copy(error)] {
    return Communicator::of(self).run(method, nullptr, Py_None, false,
                                      [&](Call&) -> nb::object { raise_again(error); });
  };
  comm.submit_collective(closure(refusal), nullptr, 0);
}

}  // namespace

nb::object call_collective(const Declared& method, Communicator& comm, PyObject* const* arguments,
                           FunctionRef<void()> reject) {
  const nb::handle first = arguments && !method.parameters.empty() ? arguments[0] : Py_None;
  if (method.timing == Declared::Timing::Blocking) {
    return comm.run(method, nullptr, first, false, [&](Call& call) {
      if (!arguments) reject();
      return Plan(method, comm, arguments).run(call);
    });
  }
  return attributed(method, comm, [&] {
    const bool is_persistent = method.timing == Declared::Timing::Persistent;
    std::unique_ptr<Plan> plan;
    try {
      if (!arguments) reject();
      plan = std::make_unique<Plan>(method, comm, arguments);
    } catch (nb::python_error& error) {
      if (!is_persistent && !is_interruption(error.value())) {
        submit_refusal(method, comm, error.value());
      }
      throw;
    }
    const size_t bytes = plan->bytes();
    Plan* const raw = plan.get();
    if (is_persistent) plan->number = ++comm.plans;
    nb::object function = planned(method, comm, std::move(plan), first);
    if (!is_persistent) return make_request(comm.submit_collective(function, raw, bytes));
    return make_persistent(closure([kept = kept_open(comm), function, raw, bytes] {
      return kept->submit_collective(function, raw, bytes);
    }));
  });
}

}  // namespace distops::python
