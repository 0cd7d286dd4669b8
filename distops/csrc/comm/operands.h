// A collective's inputs and its results, leaf by leaf. An array on its own is a tree of one leaf.
#pragma once

#include "comm/result.h"
#include "comm/tree.h"

namespace distops::python {

// The leaves of one dtype and place, which travel together.
struct Run {
  SmallVector<size_t, 1> leaves;
};
using Runs = SmallVector<Run, 1>;

class Inputs {
 public:
  // Where a leaf lies on the rank that has it. Leaves of `out` may share memory if theirs do.
  struct Origin {
    uint64_t address = 0, geometry = 0;
    bool operator==(const Origin&) const = default;
  };
  struct Leaf {
    Buffer buffer;
    // Its result, if that needs no run: None, a string, or what the ranks' numbers came to.
    nb::object value;
    Origin known;  // of one that has no array here: another rank's, or the Python object itself

    Origin origin() const;
  };
  struct Rules {
    Buffer::Use use = Buffer::Use::Move;
    bool takes_text = false;
    bool counts_bools = false;  // Python's, as ints
  };

  Inputs(Call& call, const Tree& tree, Rules rules);
  // Of a tree that another rank has. Its leaves get layouts, but no memory.
  explicit Inputs(size_t count) {
    leaves_.reserve(count);
    while (size() < count) leaves_.emplace_back();
  }

  size_t size() const { return leaves_.size(); }
  Leaf& operator[](size_t at) { return leaves_[at]; }
  Leaf* begin() { return leaves_.begin(); }
  Leaf* end() { return leaves_.end(); }

  // Of the leaves that have no value.
  void find_runs(Runs& runs);
  void add(const Run& run, Pieces& pieces) {
    for (size_t leaf : run.leaves) pieces.add(leaves_[leaf].buffer);
  }

 private:
  SmallVector<Leaf, 1> leaves_;
};

// A Result for each leaf.
class Results {
 public:
  Results(Call& call, const Tree& like, nb::handle out, Buffer::Use use = Buffer::Use::MoveInto);

  // The result of a leaf has this layout, or is this value.
  void expect(size_t leaf, const Layout& layout);
  void expect_value(size_t leaf, nb::handle value);
  // Each leaf's result is like its input, or is its value.
  void expect_like(Inputs& inputs);

  // Raises if leaves of `out` share memory but could get different results. `are_elementwise` says
  // that each element of a result comes from the same element of its input.
  void check_aliases(Inputs* inputs, bool are_elementwise);
  // Copies the inputs that a result could overwrite before they are read. A leaf that is given its
  // own result is safe if `is_in_place` says so.
  void protect(Inputs& inputs, FunctionRef<bool(size_t leaf)> is_in_place);
  // New arrays of one run are views of one buffer.
  void allocate(const Runs& runs);

  Buffer& operator[](size_t leaf) { return leaves_[leaf].target; }
  bool has_out() const { return !out_.root().is_none(); }
  void add(size_t run_number, const Run& run, Pieces& pieces);

  nb::object deliver();

 private:
  struct Leaf : Result {
    nb::object value;
  };
  // Of an array of `out`. `reach` is the furthest end of this one and those that start before it.
  struct Extent {
    const char *start, *end, *reach;
    size_t leaf;
  };
  nb::handle given(size_t leaf) const;
  std::string name(size_t leaf) const;
  void find_extents();
  void check_replaced(Inputs* inputs) const;

  Call& call_;
  const Tree& like_;
  Tree own_out_{nb::none(), "out"};
  const Tree& out_;
  const Buffer::Use use_;
  SmallVector<Leaf, 1> leaves_;
  std::vector<Buffer> wholes_;  // by run, where all its leaves are views of one
  std::vector<Extent> extents_;
};

}  // namespace distops::python
