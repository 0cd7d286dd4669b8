// MPI's collectives on buffers, as the communicator's: a reduction of flat arrays, or a PlacedMove.

#include "comm/collectives.h"
#include "comm/interruption.h"
#include "comm/placed_move.h"
#include "mpi4py/declared.h"

namespace distops::python {
namespace {

using Verb = Declared::Verb;
using Form = Spec::Form;
using Block = Spec::Block;

// A call whose arguments have been read.
class Plan {
 public:
  Plan(const Declared& method, const Communicator& comm, PyObject* const* arguments)
      : verb_(method.verb),
        rank_(comm.rank),
        size_(comm.size),
        sent_(verb_ == Verb::Bcast ? "buf" : "sendbuf", Memory::Use::Read, lasts(method)),
        received_(verb_ == Verb::Bcast ? "buf" : "recvbuf", Memory::Use::Write, lasts(method)) {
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

  // A function of Python's folds packed bytes.
  bool is_native() const { return PyUnicode_Check(op_.ptr()); }

  // The first `count` elements. If they are scattered it is a copy, and `pieces` says of what.
  nb::object array_of(const Spec& spec, size_t count, Pieces& pieces) const {
    const TypeMap& map = *spec.blocks[0].map;
    char* const data = spec.blocks[0].data;
    const npy_intp length = is_native() ? count : count * map.size;
    const nb::handle dtype = is_native() ? nb::handle(map.dtype) : dtype_for(DType::UInt8);
    const nb::handle owner = spec.memory.owner;
    if (count == 0 || map.is_contiguous(count)) {
      if (owner && PyArray_CheckExact(owner.ptr())) {
        auto* const array = reinterpret_cast<PyArrayObject*>(owner.ptr());
        if (PyArray_NDIM(array) == 1 && PyArray_DIM(array, 0) == length && map.lowest == 0 &&
            PyArray_BYTES(array) == data &&
            dtype.is(reinterpret_cast<PyObject*>(PyArray_DESCR(array)))) {
          return nb::borrow(owner);
        }
      }
      char* const start = reinterpret_cast<char*>(reinterpret_cast<intptr_t>(data) + map.lowest);
      return array_on(dtype, {&length, 1}, nullptr, start, owner);
    }
    Buffer copy;
    copy.set_dtype(dtype), copy.shape.push_back(length);
    copy.allocate();
    map.add_to(pieces.next(), data, count, owner);
    pieces[0].read(copy.data);
    return copy.owner;
  }

  void fold(Call& call) const {
    const Block& first = operands().blocks[0];
    const bool scatters = verb_ == Verb::ReduceScatter || verb_ == Verb::ReduceScatterBlock;
    Indices counts = counts_;
    if (scatters && counts.empty()) {
      counts = Indices(size_);
      call.share(call.sign(-12), &received_.blocks[0].count, counts.data(), sizeof(intptr_t));
      check_counts(counts);
    }
    Pieces source, target;
    const nb::object x = array_of(operands(), first.count * operands().blocks.size(), source);
    nb::object out = nb::none();
    if (sent_.empty() && !scatters && source.empty()) {
      out = x;
    } else if (!received_.empty()) {
      out = array_of(received_, scatters ? counts[rank_] : first.count, target);
    }
    const auto make = [&](auto collective, auto... given) {
      PyObject* const arguments[] = {x.ptr(), op_.ptr(), nb::handle(given).ptr()..., out.ptr()};
      collective(call, arguments);
    };
    if (scatters) {
      for (intptr_t& count : counts) count *= is_native() ? 1 : first.map->size;
      make(reduce_scatter, nb::int_(0), tuple_from(counts));
    } else if (verb_ == Verb::Allreduce) {
      make(allreduce);
    } else if (verb_ == Verb::Reduce) {
      make(reduce, nb::int_(root_));
    } else {
      verb_ == Verb::Scan ? make(scan, Py_False) : void(exscan(call, x, op_, out));
    }
    if (!target.empty())
      target[0].write(PyArray_BYTES(reinterpret_cast<PyArrayObject*>(out.ptr())));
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
  comm.submit_collective(closure(refusal), 0);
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
    if (is_persistent) plan->number = ++comm.plans;
    nb::object function = planned(method, comm, std::move(plan), first);
    if (!is_persistent) return make_request(comm.submit_collective(function, bytes));
    return make_persistent(closure([self = nb::borrow(comm.self()), function, bytes] {
      return Communicator::of(self).submit_collective(function, bytes);
    }));
  });
}

}  // namespace distops::python
