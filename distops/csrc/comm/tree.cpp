#include "comm/tree.h"

#include "comm/encoding.h"

namespace distops::python {
namespace {

constexpr char kTrees[] = "distops.comm.trees";
Imported builtin_key(kTrees, "builtin_key"), portable_key(kTrees, "portable_key");
Imported key_text(kTrees, "key_text");
Imported dict_like(kTrees, "dict_like"), named_tuple(kTrees, "named_tuple");
Imported replace_item(kTrees, "replace_item");
Name fields("_fields"), make("_make"), attributes("__dict__");

// Python's own hash of a string differs between processes.
uint64_t hash_key(nb::handle key, bool is_builtin = false) {
  if (PyUnicode_CheckExact(key.ptr())) {
    if (PyUnicode_IS_ASCII(key.ptr())) {
      const auto* const text = static_cast<char*>(PyUnicode_DATA(key.ptr()));
      return Signature().add({text, size_t(PyUnicode_GET_LENGTH(key.ptr()))}).value();
    }
    Py_ssize_t length;
    if (const char* const text = PyUnicode_AsUTF8AndSize(key.ptr(), &length)) {
      return Signature().add({text, static_cast<size_t>(length)}).value();
    }
    PyErr_Clear();  // it has a lone surrogate, which its repr escapes
  } else if (PyLong_CheckExact(key.ptr())) {
    int overflow;
    const long long number = PyLong_AsLongLongAndOverflow(key.ptr(), &overflow);
    if (!overflow) return number;
  }
  if (!is_builtin) return hash_key(builtin_key(key), true);
  return Signature().add(1).add(text_of(key_text(key))).value();
}

void set_item(nb::handle container, nb::handle key, nb::handle value) {
  if (PyObject_SetItem(container.ptr(), key.ptr(), value.ptr()) < 0) throw nb::python_error();
}

}  // namespace

void Tree::flatten(nb::object&& object, nb::object&& key, int parent, int position, uint64_t step,
                   int depth) {
  const int node = static_cast<int>(nodes_.size());
  PyObject* const raw = object.ptr();
  const Type type = !is_container(object)            ? Type::Leaf
                    : PyList_Check(raw)              ? Type::List
                    : PyODict_Check(raw)             ? Type::OrderedDict
                    : PyDict_Check(raw)              ? Type::Dict
                    : PyTuple_CheckExact(raw)        ? Type::Tuple
                    : nb::hasattr(raw, fields.get()) ? Type::NamedTuple
                                                     : Type::Tuple;
  nodes_.push_back({std::move(object), std::move(key), type, parent, position, 0, node + 1,
                    leaves_.size(), step});
  paths_.add(step).add((type == Type::Leaf) | depth << 8);
  if (type == Type::Leaf) return leaves_.push_back(node);
  flatten_container(node, depth);
}

void Tree::flatten_container(int node, int depth) {
  PyObject* const raw = nodes_[node].object.ptr();
  const Type type = nodes_[node].type;
  containers_.add(static_cast<int>(std::min(type, Type::Dict)));
  if (depth == kMaxDepth) refuse_depth(node);
  if (type >= Type::Dict) {
    flatten_dict(node, depth);
  } else {
    if (type == Type::NamedTuple) {
      const uint64_t names = hash_key(fields.of(raw), true);
      containers_.add(names);
      fields_ = Signature().add(fields_).add(names).value();
    }
    int children = 0;
    for (; children < PySequence_Fast_GET_SIZE(raw); ++children) {
      flatten(nb::borrow(PySequence_Fast_GET_ITEM(raw, children)), {}, node, children, children,
              depth + 1);
    }
    nodes_[node].children = children;
  }
  nodes_[node].end = static_cast<int>(nodes_.size());
}

void Tree::flatten_dict(int node, int depth) {
  struct Item {
    nb::object key, value;
  };
  struct Rank {
    uint64_t hash;
    int position;
  };
  PyObject* const dict = nodes_[node].object.ptr();
  SmallVector<Item, 32> items;
  items.reserve(PyDict_GET_SIZE(dict));
  if (PyDict_CheckExact(dict) || PyODict_CheckExact(dict)) {
    PyObject *key, *value;
    for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &key, &value);) {
      items.emplace_back(nb::borrow(key), nb::borrow(value));
    }
  } else {
    static Name items_of("items");
    for (nb::handle item : items_of(dict))
      items.emplace_back(nb::object(item[0]), nb::object(item[1]));
  }
  const int count = nodes_[node].children = static_cast<int>(items.size());

  SmallVector<Rank, 32> order;
  order.reserve(count);
  const bool has_twin = like_ && node < static_cast<int>(like_->nodes_.size()) &&
                        like_->nodes_[node].children == count;
  for (int at = node + 1; has_twin && at < like_->nodes_[node].end; at = like_->nodes_[at].end) {
    const Node& child = like_->nodes_[at];
    if (!items[child.position].key.is(child.key)) break;
    order.emplace_back(child.step, child.position);
  }
  if (order.size() < items.size()) {
    order.clear();
    for (int at = 0; at < count; ++at) order.emplace_back(hash_key(items[at].key), at);
    std::ranges::sort(order, {}, &Rank::hash);
    if (const Rank* twin = std::ranges::adjacent_find(order, {}, &Rank::hash);
        twin != order.end()) {
      complain("keys_print_alike", builtin_key(items[twin->position].key));
    }
  }
  if (node == 0) nodes_.reserve(count + 1), leaves_.reserve(count);
  for (const auto [hash, at] : order) {
    flatten(std::move(items[at].value), std::move(items[at].key), node, at, hash, depth + 1);
  }
}

// A container that holds itself also ends here.
void Tree::refuse_depth(int node) const {
  std::vector<int> chain;
  for (; node >= 0; node = nodes_[node].parent) chain.insert(chain.begin(), node);
  for (auto inner = chain.begin(); inner != chain.end(); ++inner) {
    for (auto outer = chain.begin(); outer != inner; ++outer) {
      if (nodes_[*outer].object.is(nodes_[*inner].object)) {
        complain("holds_itself", argument_ + path(*inner), argument_ + path(*outer),
                 nodes_[*inner].object);
      }
    }
  }
  complain("too_deep", argument_, kMaxDepth, path(chain[3]));
}

std::string Tree::path(int node) const {
  if (node == 0) return "";
  const Node& own = nodes_[node];
  const std::string step =
      own.key ? nb::repr(builtin_key(own.key)).c_str() : std::to_string(own.position);
  return path(own.parent).append("[").append(step).append("]");
}

void Tree::check_mirrored_by(const Tree& out) const {
  const bool fields_differ = fields_ && out.fields_ && fields_ != out.fields_;
  if (paths_.value() != out.paths_.value() || fields_differ) {
    complain("unlike_out", walk(), out.walk());
  }
}

std::vector<int> Tree::children_of(int node) const {
  std::vector<int> children(nodes_[node].children);
  for (int child = node + 1; child < nodes_[node].end; child = nodes_[child].end) {
    children[nodes_[child].position] = child;
  }
  if (!PyODict_CheckExact(nodes_[node].object.ptr())) return children;
  // After move_to_end, its order is not the one in which it holds its items.
  const nb::list keys(nodes_[node].object);
  const auto is_key_of = [this](nb::handle key, int child) { return key.is(nodes_[child].key); };
  if (!std::equal(keys.begin(), keys.end(), children.begin(), children.end(), is_key_of)) {
    nb::dict by_key;
    for (int child : children) by_key[nodes_[child].key] = child;
    children.clear();
    for (nb::handle key : keys) children.push_back(nb::cast<int>(by_key[key]));
  }
  return children;
}

nb::object Tree::rebuild(FunctionRef<nb::object(size_t)> value) const {
  return is_nested() ? rebuild(0, value) : value(0);
}

nb::object Tree::rebuild(int node, FunctionRef<nb::object(size_t)> value) const {
  const Node& own = nodes_[node];
  if (own.type == Type::Leaf) return value(own.leaf);
  if (own.type >= Type::Dict) {
    const bool is_ordered = PyODict_CheckExact(own.object.ptr());
    nb::object dict = checked(is_ordered ? PyODict_New() : PyDict_New());
    for (int child : children_of(node)) set_item(dict, nodes_[child].key, rebuild(child, value));
    if (!is_ordered)
      return PyDict_CheckExact(own.object.ptr()) ? dict : dict_like(own.object, dict);
    // A state_dict keeps the versions of its modules there.
    if (PyDict_Update(attributes.of(dict).ptr(), attributes.of(own.object).ptr()) < 0) {
      throw nb::python_error();
    }
    return dict;
  }
  nb::list items;
  for (int child = node + 1; child < own.end; child = nodes_[child].end) {
    items.append(rebuild(child, value));
  }
  if (own.type == Type::List) return items;
  if (own.type == Type::NamedTuple && nb::hasattr(own.object, make.get())) {
    return make(own.object, items);
  }
  return checked(PyList_AsTuple(items.ptr()));
}

bool Tree::can_replace(size_t leaf) const {
  return !PyTuple_Check(nodes_[nodes_[leaves_[leaf]].parent].object.ptr());
}

void Tree::replace(size_t leaf, nb::handle value) const {
  const Node& own = nodes_[leaves_[leaf]];
  const nb::handle parent = nodes_[own.parent].object;
  if (own.key && !PyDict_CheckExact(parent.ptr())) {
    replace_item(parent, own.key, value);
  } else {
    set_item(parent, own.key ? own.key : nb::int_(own.position), value);
  }
}

void Tree::encode(std::string& to) const {
  is_nested() ? encode(0, to) : put_number(to, static_cast<int>(Type::Leaf));
}

void Tree::encode(int node, std::string& to) const {
  const Node& own = nodes_[node];
  put_number(to, static_cast<int>(own.type));
  if (own.type == Type::Leaf) return;
  put_number(to, own.children);
  const std::vector<int> children = children_of(node);
  if (own.type >= Type::Dict) {
    nb::list keys;
    for (int child : children) {
      const nb::object& key = nodes_[child].key;
      const bool is_plain = PyUnicode_CheckExact(key.ptr()) || PyLong_CheckExact(key.ptr());
      keys.append(is_plain ? key : portable_key(key));
    }
    put_data(to, keys);
  } else if (own.type == Type::NamedTuple) {
    put_data(to, nb::make_tuple(own.object.type().attr("__name__"), fields.of(own.object)));
  }
  for (int child : children) encode(child, to);
}

nb::object Tree::decode(std::string_view& from) {
  const Type type = static_cast<Type>(take_number(from));
  if (type == Type::Leaf) return nb::none();
  const size_t count = take_number(from);
  const nb::object names = type >= Type::NamedTuple ? take_data(from) : nb::none();
  if (type >= Type::Dict) {
    nb::object dict = checked(type == Type::Dict ? PyDict_New() : PyODict_New());
    for (nb::handle key : names) set_item(dict, key, decode(from));
    return dict;
  }
  nb::list items;
  for (size_t i = 0; i < count; ++i) items.append(decode(from));
  if (type == Type::NamedTuple) return make(named_tuple(names), items);
  return type == Type::List ? nb::object(items) : checked(PyList_AsTuple(items.ptr()));
}

nb::list Tree::walk() const {
  nb::list nodes;
  if (!is_nested()) nodes.append(nb::make_tuple("", root_));
  for (size_t node = 0; node < nodes_.size(); ++node) {
    nodes.append(nb::make_tuple(path(static_cast<int>(node)), nodes_[node].object));
  }
  return nodes;
}

void bind_tree(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def(
      "walk", [](nb::handle tree, const char* argument) { return Tree(tree, argument).walk(); },
      any, nb::arg());
  module.def(
      "rebuild",
      [](nb::handle like, nb::list leaves) {
        return Tree(like, "x").rebuild([&](size_t leaf) { return nb::object(leaves[leaf]); });
      },
      any, nb::arg());
}

}  // namespace distops::python
