// Plain arguments. Each reads the usual values itself, and has Python convert or refuse the rest.
#pragma once

#include "comm/buffer.h"

namespace distops::python {

inline int as_rank(nb::handle value, int size, const char* argument = "root") {
  static Imported convert("distops.arguments", "as_rank");
  if (const std::optional<int> rank = int_below(value, size)) return *rank;
  return nb::cast<int>(convert(value, size, argument));
}

inline int as_axis(nb::handle value, int ndim, const char* argument = "axis", Label array = {}) {
  static Imported convert("distops.arguments", "as_axis");
  if (PyLong_CheckExact(value.ptr())) {
    int overflow;
    const long axis = PyLong_AsLongAndOverflow(value.ptr(), &overflow);
    if (!overflow && -ndim <= axis && axis < ndim) return axis < 0 ? axis + ndim : axis;
  }
  return nb::cast<int>(convert(value, ndim, argument, array ? array() : "the array"));
}

inline bool as_flag(nb::handle value, const char* argument) {
  static Imported convert("distops.arguments", "as_flag");
  return (PyBool_Check(value.ptr()) ? nb::borrow(value) : convert(value, argument)).is(Py_True);
}

// Has a function of Python's convert or refuse an `op`, and remembers its answers: programs pass
// the same few objects every time. It is for a static variable, and never lets go.
class OpReader {
 public:
  constexpr OpReader(const char* module, const char* name) : convert_(module, name) {}

  ReduceOp operator()(nb::handle value) {
    for (size_t at = 0; at < std::min(count_, std::size(seen_)); ++at) {
      if (value.is(seen_[at].spelling)) return seen_[at].op;
    }
    const ReduceOp op = static_cast<ReduceOp>(PyLong_AsLong(convert_(value).ptr()));
    auto& entry = seen_[count_++ % std::size(seen_)];
    entry.op = op;
    Py_XSETREF(entry.spelling, value.inc_ref().ptr());
    return op;
  }

 private:
  Imported convert_;
  struct {
    PyObject* spelling;
    ReduceOp op;
  } seen_[16] = {};
  size_t count_ = 0;
};

// One for each rank.
using Lengths = SmallVector<npy_intp, 8>;

// Each rank's length along `axis`: `counts`, or else those of numpy.array_split.
inline void piece_lengths(Lengths& lengths, nb::handle counts, const Layout& x, int axis,
                          int size) {
  static Imported convert("distops.arguments", "as_counts");
  const npy_intp whole = x.shape[axis];
  lengths.clear();
  if (counts.is_none()) {
    for (int rank = 0; rank < size; ++rank) lengths.push_back(whole / size + (rank < whole % size));
    return;
  }
  PyObject* const raw = counts.ptr();
  if (PyList_CheckExact(raw) || PyTuple_CheckExact(raw)) {
    for (Py_ssize_t at = 0; at < PySequence_Fast_GET_SIZE(raw) && at <= size; ++at) {
      lengths.push_back(int_below(PySequence_Fast_GET_ITEM(raw, at), INT_MAX).value_or(-1));
    }
  } else if (const std::optional<View> view = view_of(counts);
             view && view->dtype == DType::Int64 && view->ndim() == 1 && view->loops_can_use_it()) {
    for (npy_intp at = 0; at < view->shape[0] && at <= size; ++at) {
      lengths.push_back(*reinterpret_cast<npy_intp*>(view->data + at * view->strides[0]));
    }
  }
  npy_intp rest = whole;
  for (npy_intp length : lengths) rest = length < 0 || rest < 0 ? -1 : rest - length;
  if (rest == 0 && lengths.size() == static_cast<size_t>(size)) return;
  lengths.clear();
  for (nb::handle each : convert(counts, whole, axis, size)) {
    lengths.push_back(nb::cast<npy_intp>(each));
  }
}

}  // namespace distops::python
