// Nested lists, tuples and dicts, as a row of leaves in an order that ignores the dicts' own.
#pragma once

#include "comm/buffer.h"

namespace distops::python {

class Tree {
 public:
  // Of containers inside one another. It keeps the recursion safe.
  static constexpr int kMaxDepth = 100;

  static bool is_container(nb::handle object) {
    return PyType_HasFeature(Py_TYPE(object.ptr()), Py_TPFLAGS_DICT_SUBCLASS |
                                                        Py_TPFLAGS_LIST_SUBCLASS |
                                                        Py_TPFLAGS_TUPLE_SUBCLASS);
  }

  Tree(nb::handle root, const char* argument) : argument_(argument) { read(root, nullptr); }
  // Of a tree that has no container yet. It is quicker if its dicts have the keys of `like`'s.
  void read(nb::handle root, const Tree* like) {
    root_ = root, like_ = like;
    if (is_container(root)) flatten(nb::borrow(root), {}, -1, 0, 0, 0);
  }

  bool is_nested() const { return !nodes_.empty(); }
  bool is_flat() const { return nodes_.size() <= leaves_.size() + 1; }
  size_t size() const { return is_nested() ? leaves_.size() : 1; }
  nb::handle root() const { return root_; }
  nb::handle leaf(size_t at) const { return is_nested() ? nodes_[leaves_[at]].object : root_; }
  std::string name(size_t leaf, const char* argument = nullptr) const {
    return (argument ? argument : argument_) + (is_nested() ? path(leaves_[leaf]) : "");
  }

  // A hash of the containers and their keys.
  uint64_t structure() const { return Signature(paths_).add(containers_.value()).value(); }
  // Raises unless `out` has leaves at the same paths. A list may stand for a tuple.
  void check_mirrored_by(const Tree& out) const;

  // New containers like these, around what `value` gives for each leaf.
  nb::object rebuild(FunctionRef<nb::object(size_t)> value) const;
  using Place = std::pair<PyObject*, int>;  // a container, and a position in it
  Place place(size_t leaf) const {
    const Node& own = nodes_[leaves_[leaf]];
    return {nodes_[own.parent].object.ptr(), own.position};
  }
  bool can_replace(size_t leaf) const;
  void replace(size_t leaf, nb::handle value) const;

  // The containers, for ranks that do not have them. Their leaves come back as None.
  void encode(std::string& to) const;
  static nb::object decode(std::string_view& from);

  // Every node with its path, such as "['w'][0]".
  nb::list walk() const;

 private:
  enum class Type : uint8_t { Leaf, List, Tuple, NamedTuple, Dict, OrderedDict };
  struct Node {
    nb::object object, key;  // only the children of dicts have keys
    Type type;
    int parent;
    int position;  // as its container holds it
    int children, end;
    size_t leaf;
    uint64_t step;  // a hash of its key, or its position
  };

  void flatten(nb::object&& object, nb::object&& key, int parent, int position, uint64_t step,
               int depth);
  [[gnu::noinline]] void flatten_container(int node, int depth);
  void flatten_dict(int node, int depth);
  [[noreturn]] void refuse_depth(int node) const;
  std::string path(int node) const;
  std::vector<int> children_of(int node) const;
  nb::object rebuild(int node, FunctionRef<nb::object(size_t)> value) const;
  void encode(int node, std::string& to) const;

  nb::handle root_;
  const Tree* like_;
  const char* const argument_;
  std::vector<Node> nodes_;  // each before its children
  std::vector<int> leaves_;
  Signature paths_, containers_;
  uint64_t fields_ = 0;
};

void bind_tree(nb::module_& module);

}  // namespace distops::python
