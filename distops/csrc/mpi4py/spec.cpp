#include "mpi4py/spec.h"

#include <structmember.h>

#include "comm/dlpack.h"

namespace distops::python {
namespace {

constexpr char kConstants[] = "distops.MPI.constants", kDatatypes[] = "distops.MPI.datatypes";
Imported in_place(kConstants, "IN_PLACE"), bottom(kConstants, "BOTTOM");
Imported datatype_class(kDatatypes, "Datatype"), datatype_for(kDatatypes, "datatype_for");

// The base of MPI.buffer, since before Python 3.12 a class of Python's cannot export memory.
struct Exporter {
  PyObject_HEAD uintptr_t address;
  Py_ssize_t bytes;
  char is_readonly;
  PyObject* owner;
};

PyTypeObject* exporter_type;

int init_exporter(PyObject* self, PyObject* arguments, PyObject*) {
  Exporter& it = *reinterpret_cast<Exporter*>(self);
  PyObject* owner;
  int is_readonly;
  if (!PyArg_ParseTuple(arguments, "knpO", &it.address, &it.bytes, &is_readonly, &owner)) return -1;
  it.is_readonly = is_readonly;
  Py_XSETREF(it.owner, Py_NewRef(owner));
  return 0;
}

int export_memory(PyObject* self, Py_buffer* view, int flags) {
  const Exporter& it = *reinterpret_cast<Exporter*>(self);
  return PyBuffer_FillInfo(view, self, reinterpret_cast<void*>(it.address), it.bytes,
                           it.is_readonly, flags);
}

void free_exporter(PyObject* self) {
  PyTypeObject* const type = Py_TYPE(self);
  Py_XDECREF(reinterpret_cast<Exporter*>(self)->owner);
  type->tp_free(self);
  Py_DECREF(type);
}

bool is_sequence(nb::handle value) {
  return PyTuple_Check(value.ptr()) || PyList_Check(value.ptr());
}

bool is_datatype(nb::handle value) {
  return PyObject_TypeCheck(value.ptr(),
                            reinterpret_cast<PyTypeObject*>(datatype_class.get().ptr()));
}

// `code` is a Datatype, a buffer's format or an array's dtype.
nb::object as_datatype(nb::handle code) {
  static PyObject* const known = PyDict_New();
  if (is_datatype(code)) return nb::borrow(code);
  if (!PyUnicode_Check(code.ptr()) && !PyArray_DescrCheck(code.ptr())) refuse("no_datatype", code);
  if (PyObject* const datatype = PyDict_GetItem(known, code.ptr())) return nb::borrow(datatype);
  nb::object datatype = datatype_for(code);
  PyDict_SetItem(known, code.ptr(), datatype.ptr());
  return datatype;
}

nb::object format_of(const Memory& memory) {
  static Name dtype("dtype");
  PyObject* const owner = memory.owner.ptr();
  if (owner && PyArray_Check(owner)) {
    return nb::borrow(
        reinterpret_cast<PyObject*>(PyArray_DESCR(reinterpret_cast<PyArrayObject*>(owner))));
  }
  const bool has_format = owner && PyMemoryView_Check(owner);
  return nb::str(has_format ? PyMemoryView_GET_BUFFER(owner)->format : "B");
}

nb::object map_of(nb::handle datatype) {
  static Name name("_map");
  nb::object map = name.of(datatype);
  if (map.is_none()) refuse("unusable_datatype", datatype);
  return map;
}

const TypeMap& as_map(nb::handle map) { return *nb::inst_ptr<TypeMap>(map); }

// NumPy's own from_dlpack has no long double, and takes an older exporter's memory as read-only.
[[gnu::noinline]] nb::object array_of_dlpack(nb::handle exporter, const char* argument) {
  static Imported capsule_of("distops.MPI.dlpack", "capsule_of"),
      dtype_of("distops.MPI.dlpack", "dtype_of");
  const nb::object capsule = capsule_of(exporter, argument);
  const bool is_versioned = PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned");
  void* const held =
      PyCapsule_GetPointer(capsule.ptr(), is_versioned ? "dltensor_versioned" : "dltensor");
  if (!held) throw nb::python_error();
  const auto* const versioned = static_cast<dlpack::Versioned*>(held);
  const dlpack::Tensor& tensor =
      is_versioned ? versioned->tensor : *static_cast<dlpack::Tensor*>(held);
  const nb::object dtype = dtype_of(tensor.code, tensor.bits, tensor.lanes);
  const npy_intp itemsize = PyDataType_ELSIZE(reinterpret_cast<PyArray_Descr*>(dtype.ptr()));
  Dims strides;
  for (int dim = 0; tensor.strides && dim < tensor.ndim; ++dim)
    strides.push_back(tensor.strides[dim] * itemsize);
  nb::object array = array_on(
      dtype, {tensor.shape, size_t(tensor.ndim)}, tensor.strides ? strides.data() : nullptr,
      static_cast<char*>(tensor.data) + tensor.byte_offset, nb::make_tuple(capsule, exporter));
  if (is_versioned && versioned->flags & 1) {
    PyArray_CLEARFLAGS(reinterpret_cast<PyArrayObject*>(array.ptr()), NPY_ARRAY_WRITEABLE);
  }
  return array;
}

// Addresses of a block's first byte, and past its last.
std::pair<intptr_t, intptr_t> span_of(const Spec::Block& block) {
  const intptr_t start = reinterpret_cast<intptr_t>(block.data);
  const intptr_t last = static_cast<intptr_t>(block.count - 1) * block.map->extent;
  return {start + block.map->lowest + std::min<intptr_t>(last, 0),
          start + block.map->highest + std::max<intptr_t>(last, 0)};
}

}  // namespace

bool is_in_place(nb::handle spec) { return spec.is(in_place.get()) || spec.is_none(); }

void read_indices(Indices& indices, nb::handle sequence, int size, const char* argument) {
  const nb::object items = checked(PySequence_Tuple(sequence.ptr()));
  const Py_ssize_t count = PyTuple_GET_SIZE(items.ptr());
  if (count != size) refuse("not_one_for_each_rank", argument, count, size);
  for (int at = 0; at < size; ++at) indices.push_back(as_index(PyTuple_GET_ITEM(items.ptr(), at)));
}

void Memory::read(nb::handle buffer, Use use, bool lasts, const char* argument) {
  static Name torch_function("__torch_function__");
  if (buffer.is_none() || buffer.is(bottom.get())) return;
  bool is_contiguous;
  if (PyArray_Check(buffer.ptr())) {
    auto* const array = reinterpret_cast<PyArrayObject*>(buffer.ptr());
    if (PyDataType_REFCHK(PyArray_DESCR(array))) refuse("no_buffer", argument, buffer);
    owner = nb::borrow(buffer), data = PyArray_BYTES(array);
    bytes = PyArray_ITEMSIZE(array);
    for (int dim = 0; dim < PyArray_NDIM(array); ++dim) bytes *= PyArray_DIM(array, dim);
    is_writable = PyArray_ISWRITEABLE(array), is_contiguous = PyArray_ISONESEGMENT(array);
  } else if (PyObject_CheckBuffer(buffer.ptr())) {
    const auto* const given = reinterpret_cast<PyMemoryViewObject*>(buffer.ptr());
    const bool serves =
        !lasts && PyMemoryView_Check(buffer.ptr()) && !(given->flags & _Py_MEMORYVIEW_RELEASED);
    owner = serves ? nb::borrow(buffer) : checked(PyMemoryView_FromObject(buffer.ptr()));
    const Py_buffer& view = *PyMemoryView_GET_BUFFER(owner.ptr());
    data = static_cast<char*>(view.buf), bytes = view.len;
    is_writable = !view.readonly,
    is_contiguous = reinterpret_cast<PyMemoryViewObject*>(owner.ptr())->flags &
                    (_Py_MEMORYVIEW_C | _Py_MEMORYVIEW_FORTRAN);
  } else {
    if (!is_known_array(buffer) && !nb::hasattr(buffer, torch_function.get())) {
      return read(array_of_dlpack(buffer, argument), use, lasts, argument);
    }
    Buffer array;
    array.read(buffer, use == Use::Write ? Buffer::Use::MoveInto : Buffer::Use::Move,
               [&] { return std::string(argument); });
    if (array.on_gpu()) refuse("on_gpu", argument);
    if (!array.is_writable && use == Use::Write) refuse("read_only", argument, buffer);
    return read(array.host_view(), use, lasts, argument);
  }
  if (!is_contiguous) refuse("strided", argument, buffer);
  if (!is_writable && use == Use::Write) refuse("read_only", argument, buffer);
}

void Spec::read(nb::handle spec, Form form, int ranks) {
  nb::object buffer = nb::borrow(spec), count = nb::none(), displacement = nb::none(),
             type = nb::none();
  if (is_sequence(spec)) {
    const Py_ssize_t length = PySequence_Fast_GET_SIZE(spec.ptr());
    if (length < 2 || length > 4) refuse("odd_spec", argument_, spec);
    PyObject* const* const items = PySequence_Fast_ITEMS(spec.ptr());
    buffer = nb::borrow(items[0]), type = nb::borrow(items[length - 1]);
    if (length > 2) count = nb::borrow(items[1]);
    if (length > 3) displacement = nb::borrow(items[2]);
    if (length == 2 && form != Form::Typed && !is_datatype(type) && !PyUnicode_Check(type.ptr())) {
      std::swap(count, type);
    }
    // In a v form a list holds the counts, and only a tuple is a pair.
    if (length < 4 && (form == Form::Vector ? PyTuple_Check(count.ptr()) : is_sequence(count))) {
      if (nb::len(count) != 2) refuse("odd_spec", argument_, spec);
      displacement = count[1], count = nb::object(count[0]);
    }
  } else if (spec.is_none() || spec.is(bottom.get()) || form == Form::Typed) {
    refuse("no_buffer", argument_, spec);
  }
  memory.read(buffer, use_, lasts_, argument_);
  if (buffer.is(bottom.get())) memory.bytes = 0, memory.owner = buffer;
  is_raw_ = type.is_none() && (PyBytes_Check(buffer.ptr()) || PyByteArray_Check(buffer.ptr()) ||
                               PyObject_TypeCheck(buffer.ptr(), exporter_type));
  if (form == Form::Typed) return read_typed(count, displacement, type, ranks);
  datatype =
      is_datatype(type) ? std::move(type) : as_datatype(type.is_none() ? format_of(memory) : type);
  maps = map_of(datatype);
  form == Form::Vector ? read_vector(count, displacement, ranks)
                       : read_even(count, displacement, form == Form::Even ? ranks : 1);
}

size_t Spec::count_elements(size_t bytes) const {
  const intptr_t extent = as_map(maps).extent;
  if (bytes == 0) return 0;
  if (extent <= 0 || bytes % extent) refuse("no_count", argument_, bytes, datatype);
  return bytes / extent;
}

void Spec::read_even(nb::handle given, nb::handle displacement, int ranks) {
  const TypeMap& map = as_map(maps);
  const intptr_t first = displacement.is_none() ? 0 : as_index(displacement);
  if (first < 0 || (first && (map.extent <= 0 || size_t(first) > memory.bytes / map.extent))) {
    refuse("bad_displacement", argument_, first, memory.bytes, datatype);
  }
  intptr_t count;
  if (given.is_none()) {
    count = count_elements(memory.bytes - first * map.extent);
    if (ranks > 1 && count % ranks) refuse("uneven", argument_, count, ranks);
    if (ranks > 1) count /= ranks;
  } else {
    count = as_index(given);
  }
  for (int rank = 0; rank < ranks; ++rank) add(map, first + rank * count, map.extent, count);
}

[[gnu::noinline]] void Spec::read_vector(nb::handle given_counts, nb::handle given_starts,
                                         int ranks) {
  const auto is_one = [](nb::handle value) {
    return PyIndex_Check(value.ptr()) &&
           !(PyArray_Check(value.ptr()) &&
             PyArray_NDIM(reinterpret_cast<PyArrayObject*>(value.ptr())));
  };
  Indices counts, starts;
  if (given_counts.is_none()) {
    const intptr_t all = count_elements(memory.bytes);
    for (int rank = 0; rank < ranks; ++rank) counts.push_back(all / ranks + (rank < all % ranks));
  } else if (is_one(given_counts)) {
    counts = Indices(ranks, as_index(given_counts));
  } else {
    read_indices(counts, given_counts, ranks, "counts");
  }
  const bool is_listed = !given_starts.is_none() && !is_one(given_starts);
  if (is_listed) read_indices(starts, given_starts, ranks, "displacements");
  const TypeMap& map = as_map(maps);
  for (intptr_t rank = 0, next = 0; rank < ranks; ++rank) {
    add(map, is_listed ? starts[rank] : next, map.extent, counts[rank]);
    if (!is_listed) next += given_starts.is_none() ? counts[rank] : as_index(given_starts);
  }
}

[[gnu::noinline]] void Spec::read_typed(nb::handle given_counts, nb::handle given_starts,
                                        nb::handle types, int ranks) {
  Indices counts, starts;
  if (given_counts.is_none() && given_starts.is_none()) {
    counts = Indices(ranks, 1), starts = Indices(ranks, 0);
  } else {
    read_indices(counts, given_counts, ranks, "counts");
    read_indices(starts, given_starts, ranks, "displacements");
  }
  const nb::object items = checked(PySequence_Tuple(types.ptr()));
  if (nb::len(items) != size_t(ranks)) {
    refuse("not_one_for_each_rank", "datatypes", nb::len(items), ranks);
  }
  static Imported byte(kDatatypes, "BYTE");
  nb::list all;
  for (int rank = 0; rank < ranks; ++rank) {
    // Programs give DATATYPE_NULL beside a count of 0.
    const nb::object map = map_of(counts[rank] ? as_datatype(items[rank]) : byte.get());
    all.append(map);
    add(as_map(map), starts[rank], 1, counts[rank]);
  }
  maps = all;
}

void Spec::add(const TypeMap& map, intptr_t first, intptr_t unit, intptr_t count) {
  static Imported check("distops.MPI.complaints", "check_bounds");
  if (count < 0) refuse("negative_count", argument_, count);
  constexpr double kMostBytes = 1e18;  // so that no product below overflows
  if (double(count) * std::max<double>(map.size, std::abs(map.extent)) > kMostBytes ||
      std::abs(double(first) * unit) > kMostBytes) {
    refuse("too_many", argument_, count, first);
  }
  const intptr_t start = reinterpret_cast<intptr_t>(memory.data);
  const Block& block = blocks.emplace_back(&map, reinterpret_cast<char*>(start + first * unit),
                                           static_cast<size_t>(count), is_raw_);
  if (block.bytes() == 0) return;
  const auto [low, high] = span_of(block);
  if (low < start || high > start + static_cast<intptr_t>(memory.bytes)) {
    check(argument_, memory.owner ? memory.owner : nb::none(), low, high, count, map.name);
  }
}

nb::list Spec::describe() const {
  nb::list all;
  for (const Block& block : blocks) all.append(nb::make_tuple(block.count, block.map->name));
  return all;
}

bool overlap(const Spec& a, const Spec& b) {
  const auto whole = [](const Spec& it) {
    std::pair<intptr_t, intptr_t> all{INTPTR_MAX, INTPTR_MIN};
    for (const Spec::Block& block : it.blocks) {
      if (block.bytes() == 0) continue;
      const auto [low, high] = span_of(block);
      all = {std::min(all.first, low), std::max(all.second, high)};
    }
    return all;
  };
  const auto meet = [](auto x, auto y) { return x.first < y.second && y.first < x.second; };
  if (!meet(whole(a), whole(b))) return false;
  for (const Spec::Block& x : a.blocks) {
    for (const Spec::Block& y : b.blocks) {
      if (x.bytes() == 0 || y.bytes() == 0) continue;
      const bool are_runs = x.map->is_contiguous(x.count) && y.map->is_contiguous(y.count);
      if (are_runs ? meet(span_of(x), span_of(y)) : span_of(x).first == span_of(y).first)
        return true;
    }
  }
  return false;
}

void bind_spec(nb::module_& module) {
  nb::class_<TypeMap>(module, "TypeMap")
      .def(nb::init<nb::str, size_t, intptr_t, nb::handle, nb::handle, nb::object, nb::object>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def_ro("name", &TypeMap::name)
      .def("type", &TypeMap::type);

  static PyMemberDef members[] = {{"address", T_ULONG, offsetof(Exporter, address), 0, nullptr},
                                  {"nbytes", T_PYSSIZET, offsetof(Exporter, bytes), 0, nullptr},
                                  {"readonly", T_BOOL, offsetof(Exporter, is_readonly), 0, nullptr},
                                  {"obj", T_OBJECT, offsetof(Exporter, owner), 0, nullptr},
                                  {}};
  static PyType_Slot slots[] = {{Py_tp_init, reinterpret_cast<void*>(init_exporter)},
                                {Py_tp_dealloc, reinterpret_cast<void*>(free_exporter)},
                                {Py_bf_getbuffer, reinterpret_cast<void*>(export_memory)},
                                {Py_tp_members, members},
                                {}};
  static PyType_Spec type = {"distops._core.Memory", sizeof(Exporter), 0, Py_TPFLAGS_BASETYPE,
                             slots};
  exporter_type = reinterpret_cast<PyTypeObject*>(checked(PyType_FromSpec(&type)).release().ptr());
  module.attr("Memory") = nb::handle(reinterpret_cast<PyObject*>(exporter_type));

  module.def(
      "memory_of",
      [](nb::handle buffer, bool is_written) {
        Memory memory;
        memory.read(buffer, is_written ? Memory::Use::Write : Memory::Use::Read, true, "buf");
        return nb::make_tuple(reinterpret_cast<uintptr_t>(memory.data), memory.bytes,
                              !memory.is_writable, memory.owner ? memory.owner : nb::none());
      },
      nb::arg().none(), nb::arg());
  module.def(
      "pack",
      [](nb::handle given) {
        Spec spec("inbuf", Memory::Use::Read, false);
        spec.read(given);
        Pieces pieces;
        spec.add_to(pieces.next(), spec.blocks[0]);
        nb::object packed = new_bytes(pieces[0].bytes);
        pieces[0].read(data_of(packed));
        return packed;
      },
      nb::arg().none());
  module.def(
      "unpack",
      [](nb::handle given, nb::handle data, nb::handle judge) {
        Spec spec("outbuf", Memory::Use::Write, false);
        spec.read(given);
        Memory packed;
        packed.read(data, Memory::Use::Read, false, "data");
        if (!judge.is_none())
          invoke(judge, spec.blocks[0].is_raw ? nb::none() : spec.maps, spec.blocks[0].bytes());
        Pieces pieces;
        spec.add_to(pieces.next(), spec.blocks[0]);
        pieces[0].part({0, packed.bytes}).write(packed.data);
      },
      nb::arg().none(), nb::arg(), nb::arg().none() = nb::none());
}

}  // namespace distops::python
