#include "python/express_nest.h"

#include <stdexcept>

#include "python/result_memory.h"

namespace distops::python {
namespace {

using shm::Signature;

constexpr int kMaxDepth = 32;  // also ends the walk of a container that holds itself
constexpr size_t kRunAlignment = 64;
constexpr int kDTypeBits = 5;  // lead a leaf's sort key

uint64_t hash_of(Signature signature) { return signature.on(shm::Route::Express); }

PyArrayObject* as_array(nb::handle object) {
  return reinterpret_cast<PyArrayObject*>(object.ptr());
}

// Python's own hash of a string differs between processes.
bool add_key(Signature& path, PyObject* key) {
  if (PyLong_CheckExact(key)) {
    int overflow;
    path.add(0).add(PyLong_AsLongLongAndOverflow(key, &overflow));
    return !overflow;
  }
  if (!PyUnicode_CheckExact(key)) return false;
  const auto* const text = static_cast<const unsigned char*>(PyUnicode_DATA(key));
  const size_t width = PyUnicode_KIND(key), bytes = width * PyUnicode_GET_LENGTH(key);
  path.add(bytes << 3 | width);
  size_t at = 0;
  for (uint64_t word; at + sizeof(word) <= bytes; at += sizeof(word)) {
    std::memcpy(&word, text + at, sizeof(word));
    path.add(word);
  }
  uint64_t rest = 0;
  for (; at < bytes; ++at) rest = rest << 8 | text[at];
  path.add(rest);
  return true;
}

nb::object checked(PyObject* created) {
  if (!created) throw nb::python_error();
  return nb::steal(created);
}

}  // namespace

std::optional<Nest> Nest::from(nb::handle x, nb::handle out) {
  Nest nest;
  nest.leaves_.reserve(nb::len(x));
  nest.order_.reserve(nb::len(x));
  if (!out.is_none()) nest.result_ = nb::borrow(out);
  try {
    if (nest.add(x, Signature(), {{}, {}, 0, nest.result_}, 0) && nest.lay_out()) return nest;
  } catch (const nb::python_error&) {
    // The general route meets the same error, and tells the peers of it.
  }
  return std::nullopt;
}

void Nest::put(const Place& place, nb::object value) {
  PyObject* const container = place.container.ptr();
  if (!container) {
    result_ = std::move(value);
  } else if (place.key) {
    if (PyDict_SetItem(container, place.key.ptr(), value.ptr()) < 0) throw nb::python_error();
  } else {
    nb::handle(std::exchange(PySequence_Fast_ITEMS(container)[place.index], value.release().ptr()))
        .dec_ref();
  }
}

bool Nest::add(nb::handle node, Signature path, const Place& place, int depth) {
  if (!is_container(node)) return add_leaf(node, path, place);
  if (depth == kMaxDepth) return false;
  if (place.out && (!place.out.type().is(node.type()) || nb::len(place.out) != nb::len(node)))
    return false;
  return PyDict_CheckExact(node.ptr()) ? add_dict(node, path, place, depth)
                                       : add_sequence(node, path, place, depth);
}

bool Nest::add_dict(nb::handle node, Signature path, const Place& place, int depth) {
  layout_ += hash_of(path.add(static_cast<uint64_t>(Kind::Dict)));
  // The copy becomes the result, and keeps the keys alive until then.
  const nb::object dict = place.out ? nb::borrow(node) : checked(PyDict_Copy(node.ptr()));
  if (!place.out) put(place, dict);
  PyObject *key, *value;
  for (Py_ssize_t at = 0; PyDict_Next(dict.ptr(), &at, &key, &value);) {
    const nb::object child = nb::borrow(value);
    Signature below = path;
    if (!add_key(below, key)) return false;
    nb::object out;
    if (place.out) {
      out = place.out.is(node) ? child : nb::borrow(PyDict_GetItem(place.out.ptr(), key));
      if (!out.is_valid()) return false;
    }
    if (!add(child, below, {dict, key, 0, out}, depth + 1)) return false;
  }
  return true;
}

bool Nest::add_sequence(nb::handle node, Signature path, const Place& place, int depth) {
  const bool is_list = PyList_CheckExact(node.ptr());
  layout_ += hash_of(path.add(static_cast<uint64_t>(is_list ? Kind::List : Kind::Tuple)));
  // Copies, which no other thread can shorten. That of `node` becomes the result.
  nb::object items = checked(PySequence_List(node.ptr()));
  if (!is_list) items = checked(PyList_AsTuple(items.ptr()));
  const nb::object outs = place.out ? checked(PySequence_Tuple(place.out.ptr())) : nb::object();
  const Py_ssize_t length = Py_SIZE(items.ptr());
  if (place.out && Py_SIZE(outs.ptr()) != length) return false;
  if (!place.out) put(place, items);
  for (Py_ssize_t index = 0; index < length; ++index) {
    const nb::object child = nb::borrow(PySequence_Fast_GET_ITEM(items.ptr(), index));
    const nb::handle out = place.out ? PyTuple_GET_ITEM(outs.ptr(), index) : nullptr;
    if (!add(child, Signature(path).add(index), {items, {}, index, out}, depth + 1)) return false;
  }
  return true;
}

bool Nest::add_leaf(nb::handle node, Signature path, const Place& place) {
  Leaf leaf{nb::borrow(node), nb::borrow(place.out), place, Kind::Array, {}, nullptr, 0, nullptr};
  Signature layout = path;
  if (const std::optional<Plain> x = Plain::from(node)) {
    if (place.out && !place.out.is(node)) {
      const std::optional<Plain> out = Plain::from(place.out);
      if (!out || out->dtype != x->dtype || !std::ranges::equal(out->shape, x->shape)) return false;
    }
    if (place.out && !PyArray_ISWRITEABLE(as_array(place.out))) return false;
    leaf.dtype = x->dtype, leaf.src = x->data, leaf.bytes = x->bytes;
    layout.add(x->shape.size());
    for (npy_intp length : x->shape) layout.add(length);
  } else if (!place.out && PyFloat_CheckExact(node.ptr())) {
    leaf.kind = Kind::Float, leaf.dtype = DType::Float64, leaf.bytes = sizeof(double);
  } else if (!place.out && PyLong_CheckExact(node.ptr())) {
    int overflow;
    PyLong_AsLongLongAndOverflow(node.ptr(), &overflow);
    if (overflow) return false;
    leaf.kind = Kind::Int, leaf.dtype = DType::Int64, leaf.bytes = sizeof(int64_t);
    has_ints_ = true;
  } else {
    return false;
  }
  const auto dtype = static_cast<uint64_t>(leaf.dtype);
  layout_ += hash_of(layout.add(static_cast<uint64_t>(leaf.kind) << kDTypeBits | dtype));
  order_.emplace_back(dtype << (64 - kDTypeBits) | hash_of(path) >> kDTypeBits, leaves_.size());
  leaves_.push_back(std::move(leaf));
  return true;
}

bool Nest::lay_out() {
  const auto sort_key = &std::pair<uint64_t, size_t>::first;
  std::ranges::sort(order_, {}, sort_key);
  if (order_.empty() || std::ranges::adjacent_find(order_, {}, sort_key) != order_.end())
    return false;

  const auto padded = [](size_t bytes) { return (bytes + kRunAlignment - 1) & -kRunAlignment; };
  for (const auto& [key, index] : order_) {
    const Leaf& leaf = leaves_[index];
    if (runs_.empty() || runs_.back().dtype != leaf.dtype)
      runs_.push_back({leaf.dtype, nullptr, 0});
    runs_.back().bytes += leaf.bytes;
  }
  npy_intp total = 0;
  for (const Run& run : runs_) total += padded(run.bytes);
  const nb::object bytes = nb::steal(reinterpret_cast<PyObject*>(PyArray_DescrFromType(NPY_UBYTE)));
  buffer_ = checked(
      new_result(reinterpret_cast<PyArray_Descr*>(bytes.ptr()), {&total, 1}).release().ptr());

  auto next = order_.begin();
  char* start = PyArray_BYTES(as_array(buffer_));
  for (Run& run : runs_) {
    char* at = run.data = start;
    for (; next != order_.end() && leaves_[next->second].dtype == run.dtype; ++next) {
      Leaf& leaf = leaves_[next->second];
      leaf.packed = std::exchange(at, at + leaf.bytes);
      if (leaf.kind == Kind::Float) {
        *reinterpret_cast<double*>(leaf.packed) = PyFloat_AS_DOUBLE(leaf.x.ptr());
      } else if (leaf.kind == Kind::Int) {
        *reinterpret_cast<int64_t*>(leaf.packed) = PyLong_AsLongLong(leaf.x.ptr());
      }
    }
    start += padded(run.bytes);
  }
  return true;
}

void Nest::pack() const {
  for (const Leaf& leaf : leaves_) {
    if (leaf.kind == Kind::Array) std::memcpy(leaf.packed, leaf.src, leaf.bytes);
  }
}

void Nest::unpack() const {
  for (const Leaf& leaf : leaves_) {
    if (leaf.out.is_valid()) std::memcpy(PyArray_DATA(as_array(leaf.out)), leaf.packed, leaf.bytes);
  }
}

nb::object Nest::result() {
  if (leaves_.front().out.is_valid()) return result_;
  for (const Leaf& leaf : leaves_) {
    if (leaf.kind == Kind::Float) {
      put(leaf.place, nb::float_(*reinterpret_cast<double*>(leaf.packed)));
    } else if (leaf.kind == Kind::Int) {
      put(leaf.place, nb::int_(*reinterpret_cast<int64_t*>(leaf.packed)));
    } else {
      PyArrayObject* const x = as_array(leaf.x);
      if (static_cast<size_t>(PyArray_NBYTES(x)) != leaf.bytes)
        throw std::runtime_error("another thread resized an array of x during the allreduce");
      Py_INCREF(PyArray_DESCR(x));
      nb::object view = checked(PyArray_NewFromDescr(&PyArray_Type, PyArray_DESCR(x),
                                                     PyArray_NDIM(x), PyArray_DIMS(x), nullptr,
                                                     leaf.packed, NPY_ARRAY_CARRAY, nullptr));
      if (PyArray_SetBaseObject(as_array(view), buffer_.inc_ref().ptr()) < 0)
        throw nb::python_error();
      put(leaf.place, std::move(view));
    }
  }
  return result_;
}

}  // namespace distops::python
