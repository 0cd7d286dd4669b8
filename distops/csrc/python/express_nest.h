// Nested inputs on the express route.
#pragma once

#include <vector>

#include "python/ndarray.h"
#include "shm/channel.h"

namespace distops::python {

// Lists, tuples and dicts around plain arrays and Python numbers, packed into one run of elements
// for each dtype. Leaves lie in the order of their paths' hashes, so a dict's own order is no
// matter.
class Nest {
 public:
  struct Run {
    DType dtype;
    char* data;
    size_t bytes;
  };

  static bool is_container(nb::handle object) {
    return PyDict_CheckExact(object.ptr()) || PyList_CheckExact(object.ptr()) ||
           PyTuple_CheckExact(object.ptr());
  }

  // Nothing for what only the general route knows: subclasses, keys other than strings and ints,
  // other leaves, or an `out` that lacks an array for some leaf.
  static std::optional<Nest> from(nb::handle x, nb::handle out);

  // Covers every container, key, dtype and shape.
  shm::Signature layout() const { return shm::Signature().add(layout_); }
  bool has_ints() const { return has_ints_; }
  size_t bytes() const { return PyArray_SIZE(reinterpret_cast<PyArrayObject*>(buffer_.ptr())); }
  std::span<const Run> runs() const { return runs_; }

  // These two copy into the runs, and from them into `out`. They need no GIL.
  void pack() const;
  void unpack() const;

  // Returns `out`, or containers like those of `x` around views of the runs.
  nb::object result();

 private:
  enum class Kind { Array, Float, Int, Dict, List, Tuple };

  // Where a node's result goes: in a container of a new result, or into a node of `out`.
  struct Place {
    nb::handle container;
    nb::handle key;  // in a dict
    Py_ssize_t index;
    nb::handle out;
  };

  // It holds its objects, since another thread may change the containers during the call.
  struct Leaf {
    nb::object x, out;
    Place place;
    Kind kind;
    DType dtype;
    const char* src;
    size_t bytes;
    char* packed;
  };

  bool add(nb::handle node, shm::Signature path, const Place& place, int depth);
  bool add_leaf(nb::handle node, shm::Signature path, const Place& place);
  bool add_dict(nb::handle node, shm::Signature path, const Place& place, int depth);
  bool add_sequence(nb::handle node, shm::Signature path, const Place& place, int depth);
  bool lay_out();
  void put(const Place& place, nb::object value);

  std::vector<Leaf> leaves_;
  std::vector<std::pair<uint64_t, size_t>> order_;  // each leaf's sort key and index
  std::vector<Run> runs_;
  uint64_t layout_ = 0;  // a sum over the nodes, which no order changes
  bool has_ints_ = false;
  nb::object buffer_, result_;
};

}  // namespace distops::python
