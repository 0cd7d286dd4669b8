// The one door for arrays: any argument becomes a Buffer, and any result goes back in kind.
#pragma once

#include "comm/python.h"
#include "transport/transport.h"

namespace distops::python {

// In the order of KINDS in arrays.py.
enum class Kind : uint8_t { Array, Scalar, Number, Tensor, Cupy, CudaTensor };

using Dims = SmallVector<npy_intp, 4>;

// An argument's name, such as x['w'], which is worked out only for an error.
using Label = FunctionRef<std::string()>;
inline constexpr auto name_x = [] { return std::string("x"); };
inline constexpr auto name_out = [] { return std::string("out"); };

// All that is needed to make a result.
struct Layout {
  nb::object dtype;           // in native byte order
  std::optional<DType> code;  // if arithmetic takes it
  size_t itemsize = 0;
  Dims shape;
  Kind kind = Kind::Array;

  PyArray_Descr* descr() const { return reinterpret_cast<PyArray_Descr*>(dtype.ptr()); }
  int ndim() const { return static_cast<int>(shape.size()); }
  bool on_gpu() const { return kind >= Kind::Cupy; }
  // With the length of `axis` taken as 1, if there is one.
  size_t bytes(int axis = -1) const {
    size_t bytes = itemsize;
    for (int dim = 0; dim < ndim(); ++dim) bytes *= dim == axis ? 1 : shape[dim];
    return bytes;
  }
  bool has_dtype_of(const Layout& other) const {
    return code || other.code ? code == other.code : PyArray_EquivTypes(descr(), other.descr());
  }

  void set_dtype(DType type);
  void set_dtype(nb::handle descr);

  // Adds the dtype, the place and the shape, but for the length of `free_axis`.
  void sign(Signature& signature, int free_axis = -1) const;
  // `encode` is `encode_form` and then the kind. No form begins with another.
  void encode_form(std::string& to) const;
  void encode(std::string& to) const;
  void decode(std::string_view& from);
};

enum class Unfit { No, Number, Place, Dtype, Shape, ReadOnly, Broadcast };

struct Buffer : Layout {
  nb::object owner;  // of the memory. On a GPU, a CuPy array of this very layout.
  char* data = nullptr;
  Dims strides;
  int device = -1;
  bool is_contiguous = true;  // and aligned
  bool is_writable = true;
  // Whether `owner` is an array whose bytes a result may not simply replace: they are swapped, or
  // have gaps between fields. Only an `out` is.
  bool is_indirect = false;

  enum class Use { Move, Reduce, MoveInto, ReduceInto };
  void read(nb::handle value, Use use, Label label);
  // False unless the tensor is strided, on the host, and of a dtype that arithmetic takes.
  [[gnu::noinline]] bool read_tensor(nb::handle tensor);
  // The rest of `read`, given what arrays.as_array made of `value`.
  void adopt(nb::handle value, nb::handle array, nb::handle kind_name, Use use);

  // Gives the layout new memory. On a GPU, the device must be the current one.
  void allocate();
  // Takes its memory from a contiguous buffer of its dtype, `offset` bytes in.
  void carve(const Buffer& whole, size_t offset);
  // Moves to new memory, with the same values.
  void detach();

  // An array on the memory, which is not read. Of a GPU's, it serves only to compare places.
  nb::object host_view() const;
  nb::object view() const { return on_gpu() ? owner : host_view(); }
  // `owner`, which must be a new array, as the kind of thing that the user expects.
  nb::object in_kind() const;

  // The rule of `out=`. `check_fits` raises what is wrong.
  Unfit unfit(const Layout& result) const;
  void check_fits(const Layout& result, nb::handle out, Label label) const;

  struct Span {
    const char *start, *end;
  };
  Span span() const { return is_contiguous ? Span{data, data + bytes()} : strided_span(); }
  bool may_overlap(const Buffer& other) const;
  bool is_same_view(const Buffer& other) const;
  uint64_t geometry() const;  // a hash of the shape and the strides

 private:
  Span strided_span() const;
  [[gnu::noinline]] bool interleaves_with(const Buffer& other) const;
  [[gnu::noinline]] void convert(nb::handle value, Use use, Label label);
  void read_array(nb::handle array);
  void read_gpu_array(nb::handle array);
  [[gnu::noinline]] bool read_number(nb::handle value);
  char* box();
  void pack_strides();
  void find_contiguity();
};

// Whether it is of a type that `read` takes without Python.
bool is_known_array(nb::handle value);

// Between arrays, or from anything that arrays.as_array takes.
void copy_array(nb::handle to, nb::handle from);

// So that autograd refuses a backward pass that needs a tensor's old values.
void mark_written(nb::handle tensors);

// A NumPy array on memory that `owner` keeps alive. Without strides it is contiguous.
nb::object array_on(nb::handle dtype, Shape shape, const npy_intp* strides, char* data,
                    nb::handle owner);

nb::handle dtype_for(DType code);
nb::handle name_of(Kind kind);

void bind_buffer(nb::module_& module);

}  // namespace distops::python
