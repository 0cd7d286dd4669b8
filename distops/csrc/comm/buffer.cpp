#include "comm/buffer.h"

#include <numeric>

#include "comm/dlpack.h"
#include "comm/encoding.h"
#include "comm/result_memory.h"

namespace distops::python {
namespace {

constexpr char kArrays[] = "distops.arrays", kDtypes[] = "distops.dtypes";
constexpr int kCodes = static_cast<int>(DType::Complex128) + 1;

Imported as_array(kArrays, "as_array"), as_operand(kArrays, "as_operand");
Imported as_kind(kArrays, "as_kind"), kinds(kArrays, "KINDS"), refuse_out(kArrays, "refuse_out");
Imported native_dtype(kDtypes, "native"), encode_dtype(kDtypes, "encode");
Imported decode_dtype(kDtypes, "decode"), of_code(kDtypes, "of_code");
Imported empty_on_gpu(kArrays, "empty_on_gpu");
Name is_neg("is_neg"), is_conj("is_conj");

PyArrayObject* as_ndarray(nb::handle object) {
  return reinterpret_cast<PyArrayObject*>(object.ptr());
}

// The types that are read without Python, once it has converted one of their kind.
struct {
  bool has_asked_torch = false;
  const dlpack::Api* api = nullptr;
  nb::handle tensor, parameter, from_numpy, cupy_array;
} known;

void learn_torch() {
  known.has_asked_torch = true;
  const nb::object torch = nb::module_::import_("torch"), tensor = torch.attr("Tensor");
  known.from_numpy = nb::getattr(torch, "from_numpy").release();
  const nb::object capsule = nb::getattr(tensor, "__dlpack_c_exchange_api__", nb::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return;
  known.api = static_cast<dlpack::Api*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (known.api->major != 1 || !known.api->view) return;
  known.tensor = nb::object(tensor).release();
  known.parameter = nb::getattr(torch.attr("nn"), "Parameter").release();
}

bool is_plain_tensor(nb::handle value) {
  return value.type().is(known.tensor) || value.type().is(known.parameter);
}

// An array on a tensor's memory, or None if Python must be asked for one.
PyObject* view_plain_tensor(PyObject*, PyObject* tensor) {
  return for_python([&] {
    if (!known.has_asked_torch) learn_torch();
    Buffer buffer;
    return is_plain_tensor(tensor) && buffer.read_tensor(tensor) ? buffer.host_view() : nb::none();
  });
}

void read_dims(Dims& dims, nb::handle tuple) {
  dims.clear();
  for (nb::handle each : tuple) dims.push_back(nb::cast<npy_intp>(each));
}

}  // namespace

nb::handle dtype_for(DType code) {
  static PyObject* dtypes[kCodes];
  PyObject*& dtype = dtypes[static_cast<int>(code)];
  if (!dtype) dtype = of_code(static_cast<int>(code)).release().ptr();
  return dtype;
}

nb::handle name_of(Kind kind) {
  return PyTuple_GET_ITEM(kinds.get().ptr(), static_cast<int>(kind));
}

void Layout::set_dtype(DType type) {
  dtype = nb::borrow(dtype_for(type));
  code = type;
  itemsize = distops::itemsize(type);
}

void Layout::set_dtype(nb::handle given) {
  dtype = nb::borrow(given);
  code = arithmetic_dtype(descr());
  itemsize = PyDataType_ELSIZE(descr());
}

void Layout::sign(Signature& signature, int free_axis) const {
  if (!code) signature.add(text_of(marshalled(encode_dtype(dtype))));
  signature.add((code ? static_cast<int>(*code) : kCodes) | on_gpu() << 8 | ndim() << 16);
  for (int dim = 0; dim < ndim(); ++dim) signature.add(dim == free_axis ? -1 : shape[dim]);
}

void Layout::encode_form(std::string& to) const {
  put_number(to, (code ? static_cast<int>(*code) : kCodes) << 1 | on_gpu());
  if (!code) put_data(to, encode_dtype(dtype));
  put_number(to, ndim());
  for (npy_intp length : shape) put_number(to, length);
}

void Layout::encode(std::string& to) const {
  encode_form(to);
  put_number(to, static_cast<int>(kind));
}

void Layout::decode(std::string_view& from) {
  const int type = static_cast<int>(take_number(from) >> 1);
  type < kCodes ? set_dtype(static_cast<DType>(type)) : set_dtype(decode_dtype(take_data(from)));
  shape.clear();
  for (size_t dims = take_number(from); dims--;) shape.push_back(take_number(from));
  kind = static_cast<Kind>(take_number(from));
}

void Buffer::read(nb::handle value, Use use, Label label) {
  const nb::handle type = value.type();
  if (PyArray_CheckExact(value.ptr())) {
    read_array(value);
    if (code && !PyArray_ISBYTESWAPPED(as_ndarray(value))) return;
  } else if (type.is(known.cupy_array)) {
    kind = Kind::Cupy;
    return read_gpu_array(value);
  } else if (is_plain_tensor(value) ? read_tensor(value) : read_number(value)) {
    return;
  }
  convert(value, use, label);
}

void Buffer::convert(nb::handle value, Use use, Label label) {
  const bool reduces = use == Use::Reduce || use == Use::ReduceInto;
  const nb::object converted = (reduces ? as_operand : as_array)(value, label());
  adopt(value, converted[0], converted[1], use);
}

void Buffer::adopt(nb::handle value, nb::handle array, nb::handle kind_name, Use use) {
  const bool is_out = use >= Use::MoveInto;
  const Kind its_kind = static_cast<Kind>(PySequence_Index(kinds.get().ptr(), kind_name.ptr()));
  if (its_kind >= Kind::Cupy) {
    if (!known.cupy_array) known.cupy_array = array.type().inc_ref();
    read_gpu_array(array);
  } else {
    const nb::handle given = reinterpret_cast<PyObject*>(PyArray_DESCR(as_ndarray(array)));
    const nb::object native = native_dtype(given);
    const bool is_swapped = !native.equal(given);
    static Name astype("astype");
    read_array(is_swapped && !is_out ? astype(array, native) : nb::borrow(array));
    set_dtype(native);
    is_indirect = is_out && (is_swapped || PyDataType_HASFIELDS(descr()));
  }
  kind = its_kind;
  if (kind == Kind::Tensor && !known.has_asked_torch) learn_torch();
  if (is_out && (kind == Kind::Tensor || kind == Kind::CudaTensor)) {
    // Such a tensor's view is a copy.
    is_writable = is_neg(value).is(Py_False) && is_conj(value).is(Py_False);
  }
}

void Buffer::read_array(nb::handle object) {
  PyArrayObject* const array = as_ndarray(object);
  const size_t ndim = PyArray_NDIM(array);
  set_dtype(reinterpret_cast<PyObject*>(PyArray_DESCR(array)));
  shape.assign({PyArray_DIMS(array), ndim});
  strides.assign({PyArray_STRIDES(array), ndim});
  owner = nb::borrow(object);
  data = PyArray_BYTES(array);
  is_contiguous = PyArray_CHKFLAGS(array, NPY_ARRAY_CARRAY_RO);
  is_writable = PyArray_ISWRITEABLE(array);
}

void Buffer::read_gpu_array(nb::handle array) {
  static Name dtype_name("dtype"), shape_name("shape"), strides_name("strides"), data_name("data"),
      ptr("ptr"), device_id("device_id");
  set_dtype(dtype_name.of(array));
  read_dims(shape, shape_name.of(array));
  read_dims(strides, strides_name.of(array));
  const nb::object memory = data_name.of(array);
  data = reinterpret_cast<char*>(nb::cast<uintptr_t>(ptr.of(memory)));
  device = nb::cast<int>(device_id.of(memory));
  owner = nb::borrow(array);
  find_contiguity();
}

bool Buffer::read_tensor(nb::handle object) {
  dlpack::Tensor tensor;
  if (known.api->view(object.ptr(), &tensor) != 0) {
    PyErr_Clear();  // Python says it better
    return false;
  }
  const std::optional<DType> type = tensor.dtype();
  if (!type || tensor.device_type != dlpack::kCpu || !tensor.data) return false;
  set_dtype(*type);
  shape.assign({tensor.shape, static_cast<size_t>(tensor.ndim)});
  strides.clear();
  for (int dim = 0; dim < tensor.ndim; ++dim) strides.push_back(tensor.strides[dim] * itemsize);
  // DLPack has no place for these two flags, and drops them silently.
  if (is_neg(object).is(Py_True) || (type >= DType::Complex64 && is_conj(object).is(Py_True))) {
    return false;
  }
  kind = Kind::Tensor;
  owner = nb::borrow(object);
  data = static_cast<char*>(tensor.data) + tensor.byte_offset;
  find_contiguity();
  return true;
}

// Room for one element, aligned for any.
char* Buffer::box() {
  owner = checked(PyBytes_FromStringAndSize(nullptr, 32));
  const uintptr_t start = reinterpret_cast<uintptr_t>(PyBytes_AS_STRING(owner.ptr()));
  return data = reinterpret_cast<char*>(round_up(start, 16));
}

bool Buffer::read_number(nb::handle value) {
  const auto store = [this](DType type, auto number) {
    set_dtype(type);
    std::memcpy(box(), &number, sizeof(number));
    kind = Kind::Number;
    return true;
  };
  if (PyFloat_CheckExact(value.ptr())) {
    set_dtype(DType::Float64);
    owner = nb::borrow(value), kind = Kind::Number;
    data = reinterpret_cast<char*>(&reinterpret_cast<PyFloatObject*>(value.ptr())->ob_fval);
    return true;
  }
  if (PyBool_Check(value.ptr())) return store(DType::Bool, value.is(Py_True));
  if (PyLong_CheckExact(value.ptr())) {
    int overflow;
    const long long number = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
    return !overflow && store(DType::Int64, number);
  }
  if (!PyArray_IsScalar(value.ptr(), Number) && !PyArray_IsScalar(value.ptr(), Bool)) return false;
  set_dtype(checked(reinterpret_cast<PyObject*>(PyArray_DescrFromScalar(value.ptr()))));
  if (!code) return false;
  PyArray_ScalarAsCtype(value.ptr(), box());
  kind = Kind::Scalar;
  return true;
}

void Buffer::pack_strides() {
  strides = shape;
  npy_intp stride = itemsize;
  for (int dim = ndim(); dim-- > 0; stride *= shape[dim]) strides[dim] = stride;
  is_contiguous = true;
}

void Buffer::find_contiguity() {
  is_contiguous =
      !code || reinterpret_cast<uintptr_t>(data) % std::min<size_t>(itemsize, 8) == 0 || on_gpu();
  npy_intp stride = itemsize;
  for (int dim = ndim(); dim-- > 0; stride *= shape[dim]) {
    is_contiguous &= shape[dim] == 1 || strides[dim] == stride;
  }
}

void Buffer::allocate() {
  is_indirect = false;
  if (on_gpu()) return read_gpu_array(empty_on_gpu(tuple_from(shape), dtype));
  owner = new_result(descr(), shape);
  data = PyArray_BYTES(as_ndarray(owner));
  pack_strides();
}

void Buffer::carve(const Buffer& whole, size_t offset) {
  if (on_gpu()) {
    static Name reshape("reshape");
    const size_t start = offset / itemsize;
    const nb::object part = whole.owner[nb::slice(start, start + bytes() / itemsize)];
    return read_gpu_array(reshape(part, tuple_from(shape)));
  }
  data = whole.data + offset;
  owner = array_on(dtype, shape, nullptr, data, whole.owner);
  pack_strides();
}

void Buffer::detach() {
  static Imported copy_on_gpu(kArrays, "copy_on_gpu");
  if (on_gpu()) return read_gpu_array(copy_on_gpu(owner));
  Scattered old;
  old.add(data, itemsize, shape, strides);
  const nb::object old_owner = owner;
  allocate();
  PythonCaller caller;
  if (old.bytes() > kLongWorkBytes) caller.before_long_work();
  old.read({0, old.bytes()}, data);
}

nb::object Buffer::host_view() const {
  return is_indirect ? owner : array_on(dtype, shape, strides.data(), data, owner);
}

nb::object Buffer::in_kind() const {
  if (kind == Kind::Array || kind == Kind::Cupy || (kind < Kind::Tensor && ndim())) return owner;
  if (kind == Kind::Scalar) return checked(PyArray_Return(as_ndarray(owner.inc_ref())));
  if (kind == Kind::Number) return checked(PyArray_GETITEM(as_ndarray(owner), data));
  if (kind == Kind::Tensor && known.from_numpy && code && code != DType::BFloat16) {
    return invoke(known.from_numpy, owner);
  }
  return as_kind(owner, name_of(kind));
}

Unfit Buffer::unfit(const Layout& result) const {
  if (kind == Kind::Scalar || kind == Kind::Number) return Unfit::Number;
  if (on_gpu() != result.on_gpu()) return Unfit::Place;
  if (!has_dtype_of(result)) return Unfit::Dtype;
  if (shape != result.shape) return Unfit::Shape;
  if (!is_writable) return Unfit::ReadOnly;
  for (int dim = 0; !is_contiguous && dim < ndim(); ++dim) {
    if (shape[dim] > 1 && strides[dim] == 0 && bytes()) return Unfit::Broadcast;
  }
  return Unfit::No;
}

void Buffer::check_fits(const Layout& result, nb::handle out, Label label) const {
  if (const Unfit reason = unfit(result); reason != Unfit::No) {
    refuse_out(static_cast<int>(reason), out, tuple_from(result.shape), result.dtype, label(),
               result.on_gpu());
  }
}

Buffer::Span Buffer::strided_span() const {
  if (bytes() == 0) return {data, data};
  Span span{data, data + itemsize};
  for (int dim = 0; dim < ndim(); ++dim) {
    (strides[dim] < 0 ? span.start : span.end) += strides[dim] * (shape[dim] - 1);
  }
  return span;
}

bool Buffer::may_overlap(const Buffer& other) const {
  const Span a = span(), b = other.span();
  return on_gpu() == other.on_gpu() && std::max(a.start, b.start) < std::min(a.end, b.end) &&
         !interleaves_with(other);
}

// As two columns of a grid do: all runs of both begin a multiple of one period apart, and theirs
// take different parts of it.
bool Buffer::interleaves_with(const Buffer& other) const {
  npy_intp period = 0;
  const auto run_of = [&](const Buffer& it) {
    npy_intp run = it.itemsize;
    for (int dim = it.ndim(); dim-- > 0;) {
      if (it.shape[dim] == 1) continue;
      it.strides[dim] == run ? run *= it.shape[dim] : period = std::gcd(period, it.strides[dim]);
    }
    return run;
  };
  const npy_intp own = run_of(*this), theirs = run_of(other);
  if (period == 0) return false;
  const npy_intp gap = ((other.data - data) % period + period) % period;
  return own <= gap && gap + theirs <= period;
}

bool Buffer::is_same_view(const Buffer& other) const {
  if (data != other.data || itemsize != other.itemsize) return false;
  if (is_contiguous && other.is_contiguous) return bytes() == other.bytes();
  return (shape == other.shape && strides == other.strides) || geometry() == other.geometry();
}

uint64_t Buffer::geometry() const {
  Signature hash;
  hash.add(itemsize);
  for (int dim = 0; dim < ndim(); ++dim) {
    if (shape[dim] != 1) hash.add(shape[dim]).add(strides[dim]);
  }
  return hash.value();
}

bool is_known_array(nb::handle value) {
  return PyArray_CheckExact(value.ptr()) || value.type().is(known.tensor);
}

void copy_array(nb::handle to, nb::handle from) {
  static Imported copy(kArrays, "copy");
  copy(to, from);
}

void mark_written(nb::handle tensors) {
  static Name torch("torch"), autograd("autograd"), graph("graph"), increment("increment_version");
  increment(graph.of(autograd.of(loaded_module(torch))), tensors);
}

nb::object array_on(nb::handle dtype, Shape shape, const npy_intp* strides, char* data,
                    nb::handle owner) {
  static char nothing[16];  // NumPy would take null as a wish for new memory
  nb::object array = checked(
      PyArray_NewFromDescr(&PyArray_Type, reinterpret_cast<PyArray_Descr*>(dtype.inc_ref().ptr()),
                           static_cast<int>(shape.size()), shape.data(), strides,
                           data ? data : nothing, NPY_ARRAY_WRITEABLE, nullptr));
  if (owner) PyArray_SetBaseObject(as_ndarray(array), owner.inc_ref().ptr());
  return array;
}

void bind_buffer(nb::module_& module) {
  static PyMethodDef functions[] = {{"view_plain_tensor", view_plain_tensor, METH_O, nullptr}, {}};
  if (PyModule_AddFunctions(module.ptr(), functions)) throw_python_error();
  module.def("check_out", [](nb::handle out, nb::handle array, nb::handle kind, nb::handle shape,
                             nb::handle dtype, const std::string& argument, bool on_gpu) {
    Buffer view;
    view.adopt(out, array, kind, Buffer::Use::MoveInto);
    Layout result;
    result.set_dtype(dtype);
    read_dims(result.shape, shape);
    result.kind = on_gpu ? Kind::Cupy : Kind::Array;
    view.check_fits(result, out, [&] { return argument; });
    if (view.kind == Kind::Tensor || view.kind == Kind::CudaTensor) mark_written(out);
  });
  module.def("array_at", [](uintptr_t address, nb::handle dtype, nb::handle shape,
                            nb::handle strides, nb::handle owner) {
    Dims lengths, steps;
    read_dims(lengths, shape), read_dims(steps, strides);
    return array_on(dtype, lengths, steps.data(), reinterpret_cast<char*>(address), owner);
  });
}

}  // namespace distops::python
