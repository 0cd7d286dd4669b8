// What the express route's collectives share: signatures, results, and the way through the gate.
#pragma once

#include <algorithm>

#include "python/caller.h"
#include "python/ndarray.h"
#include "python/result_memory.h"

namespace distops::python::express {

using namespace shm;

// Keeps a second thread out of a communicator's collectives. The GIL guards it.
struct Gate {
  bool held = false;
  // While submitted collectives are queued, the thread that runs them. Otherwise 0.
  unsigned long reserved_for = 0;

  bool enter() {
    if (reserved_for && reserved_for != PyThread_get_thread_ident()) return false;
    return !std::exchange(held, true);
  }
  void leave() { held = false; }
};

enum class Call {
  Barrier,
  Allreduce,
  AllreduceInt,
  AllreduceNest,
  Reduce,
  ReduceScatter,
  Scan,
  Allgather,
  Gather,
  Broadcast,
  Scatter,
  Alltoall
};

constexpr CallName kCallNames[] = {{"barrier"}, {"allreduce"},      {"allreduce"}, {"allreduce"},
                                   {"reduce"},  {"reduce_scatter"}, {"scan"},      {"allgather"},
                                   {"gather"},  {"broadcast"},      {"scatter"},   {"alltoall"}};

inline Signature layout_of(DType dtype, Shape shape) {
  Signature signature;
  signature.add(static_cast<uint64_t>(dtype)).add(shape.size());
  for (npy_intp length : shape) signature.add(length);
  return signature;
}

inline uint64_t sign(Signature layout, Call call, int op = 0, int detail = 0) {
  return layout.add(static_cast<uint64_t>(call)).add(op).add(detail).on(Route::Express);
}

inline uint64_t sign(const Plain& x, Call call, int op = 0, int detail = 0) {
  return sign(layout_of(x.dtype, x.shape), call, op, detail);
}

inline bool is_zero(nb::handle object) { return int_below(object, 1).has_value(); }

// A shape made of a first length and the lengths after it.
class Rows {
 public:
  Rows(npy_intp rows, Shape rest) : ndim_(rest.size() + 1) {
    lengths_[0] = rows;
    std::ranges::copy(rest, lengths_ + 1);
  }
  operator Shape() const { return {lengths_, ndim_}; }

 private:
  size_t ndim_;
  npy_intp lengths_[NPY_MAXDIMS + 1];
};

struct Result {
  nb::object object;
  char* data;
};

// Returns `out`, or a new array for None. `out` may overlap `x` only by starting at `in_place`.
inline std::optional<Result> result_for(const Plain& x, Shape shape, nb::handle out,
                                        const char* in_place) {
  if (out.is_none()) {
    nb::object fresh = new_result(x.descr, shape);
    if (!fresh.is_valid()) {
      PyErr_Clear();
      return std::nullopt;
    }
    char* const data = PyArray_BYTES(reinterpret_cast<PyArrayObject*>(fresh.ptr()));
    return Result{std::move(fresh), data};
  }
  const std::optional<Plain> given = Plain::writable(out);
  if (!given || given->dtype != x.dtype || !std::ranges::equal(given->shape, shape) ||
      (given->overlaps(x) && given->data != in_place)) {
    return std::nullopt;
  }
  return Result{nb::borrow(out), given->data};
}

class Collectives {
 protected:
  Collectives(Channel& channel, Gate& gate)
      : channel_(channel), gate_(gate), me_(channel.rank()), size_(channel.size()) {}

  static std::optional<Result> nothing() { return Result{nb::none(), nullptr}; }

  bool splits_evenly(const Plain& x) const { return !x.shape.empty() && x.shape[0] % size_ == 0; }
  Rows piece_shape(const Plain& x) const { return {x.shape[0] / size_, x.shape.subspan(1)}; }

  // Scratch vectors may be used only inside `pump`, behind the gate.
  template <class Pump>
  bool completes(Call call, Pump pump, PythonCaller& caller) {
    if (!channel_.usable() || !gate_.enter()) return false;
    channel_.enter(kCallNames[static_cast<int>(call)]);
    const Status status = pump(caller);
    caller.hold_gil();
    gate_.leave();
    return caller.settle(status) == Status::Ok;
  }

  template <class Pump>
  bool completes(Call call, Pump pump) {
    PythonCaller caller;
    return completes(call, pump, caller);
  }

  template <class Pump>
  nb::object run(Call call, const nb::object& result, Pump pump) {
    return completes(call, pump) ? result : declined();
  }

  Channel& channel_;
  Gate& gate_;
  const int me_, size_;
};

}  // namespace distops::python::express
