// The collectives on arrays. Each takes the arguments of the Communicator's method of its name, in
// the order of its parameters.
#pragma once

#include "comm/result.h"

namespace distops::python {

// In reductions.cpp.
nb::object allreduce(Call& call, PyObject* const* arguments);
nb::object reduce(Call& call, PyObject* const* arguments);
nb::object reduce_scatter(Call& call, PyObject* const* arguments);
nb::object scan(Call& call, PyObject* const* arguments);
std::optional<ReduceOp> as_op(nb::handle value);           // none for a function of the user's
Fold fold_for(const Layout& x, ReduceOp op, Label label);  // raises if there is none
void fill_with_empty_value(Buffer& target, ReduceOp op);

// In exact.cpp.
nb::object reduce_exact(Call& call, PyObject* const* arguments);

// In gathers.cpp.
nb::object allgather(Call& call, PyObject* const* arguments);
nb::object gather(Call& call, PyObject* const* arguments);
nb::object barrier(Call& call, PyObject* const* arguments);

// In broadcasts.cpp.
nb::object broadcast(Call& call, PyObject* const* arguments);
nb::object scatter(Call& call, PyObject* const* arguments);

// In alltoall.cpp.
nb::object alltoall(Call& call, PyObject* const* arguments);

// Whether `part` is the very slice of `whole` that starts there.
inline bool is_slice_of(const Buffer& part, const Buffer& whole, int axis, npy_intp start) {
  return part.is_contiguous && whole.is_contiguous && is_outermost(whole, axis) &&
         part.data == whole.data + start * whole.bytes(axis);
}

inline npy_intp sum_of(Shape lengths) {
  npy_intp total = 0;
  for (npy_intp length : lengths) total += length;
  return total;
}

// What a rank whose result is the ranks' rows, joined, can say of it before it knows their lengths.
struct Guess {
  // For Header::expects. Higher values are the length of `out`, plus kLength.
  enum : uint64_t { kNothing, kNewArray, kUnsure, kLength };

  static uint64_t of(Result& result, nb::handle out, const Buffer& x, int axis);
  // Whether every rank can go on with a result of this length.
  static bool all_hold(const Headers& headers, int size, npy_intp length, size_t unit);
};

}  // namespace distops::python
