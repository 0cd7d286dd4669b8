// mpi4py's buffer specifications: a buffer, perhaps with counts, displacements and datatypes.
#pragma once

#include "mpi4py/typemap.h"

namespace distops::python {

// Raises the error that a function of MPI/complaints.py words.
template <class... Arguments>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const char* name, Arguments&&... arguments) {
  raise_again(Imported("distops.MPI.complaints", name)(std::forward<Arguments>(arguments)...));
}

// Any int, as MPI's programs pass NumPy's and bools too.
inline intptr_t as_index(nb::handle value) {
  const Py_ssize_t index = PyLong_CheckExact(value.ptr())
                               ? PyLong_AsSsize_t(value.ptr())
                               : PyNumber_AsSsize_t(value.ptr(), PyExc_OverflowError);
  if (index == -1 && PyErr_Occurred()) throw nb::python_error();
  return index;
}

// A rank or a tag, which mpi4py takes more loosely.
inline intptr_t as_int(nb::handle value) {
  static Imported convert("distops.MPI.handles", "as_int");
  return PyLong_CheckExact(value.ptr()) ? as_index(value) : as_index(convert(value));
}

using Indices = SmallVector<intptr_t, 8>;
void read_indices(Indices& indices, nb::handle sequence, int size, const char* argument);

// A new array of uint8.
inline nb::object new_bytes(size_t bytes) {
  Buffer array;
  array.set_dtype(DType::UInt8), array.shape.push_back(bytes);
  array.allocate();
  return array.owner;
}

bool is_in_place(nb::handle spec);

// Contiguous host memory.
struct Memory {
  enum class Use { Read, Write };

  // If it `lasts` beyond the call, the program cannot release or resize it meanwhile.
  void read(nb::handle buffer, Use use, bool lasts, const char* argument);

  nb::object owner;
  char* data = nullptr;
  size_t bytes = 0;
  bool is_writable = true;
};

// One side of a call: its memory, cut into one block or into one for each rank.
struct Spec {
  struct Block {
    const TypeMap* map;
    char* data;
    size_t count;
    bool is_raw;  // bare bytes, which match any type

    size_t bytes() const { return map->size * count; }
    uint32_t type() const { return is_raw ? 0 : map->type(bytes()); }
  };
  enum class Form { Whole, Even, Vector, Typed };  // the last three as in Gather, v and w

  Spec(const char* argument, Memory::Use use, bool lasts)
      : argument_(argument), use_(use), lasts_(lasts) {}
  void read(nb::handle spec, Form form = Form::Whole, int ranks = 1);

  bool empty() const { return blocks.empty(); }
  void add_to(Pieces& pieces, const Block& block) const {
    block.map->add_to(pieces, block.data, block.count, memory.owner);
  }
  // The counts and the datatypes' names.
  nb::list describe() const;

  Memory memory;
  nb::object datatype;  // unless the form is Typed
  nb::object maps;      // keeps the blocks' own: one, or a list
  SmallVector<Block, 2> blocks;

 private:
  void read_even(nb::handle count, nb::handle displacement, int ranks);
  void read_vector(nb::handle counts, nb::handle displacements, int ranks);
  void read_typed(nb::handle counts, nb::handle displacements, nb::handle types, int ranks);
  size_t count_elements(size_t bytes) const;
  void add(const TypeMap& map, intptr_t first, intptr_t unit, intptr_t count);

  const char* argument_;
  Memory::Use use_;
  bool lasts_, is_raw_ = false;
};

// Whether contiguous pieces of the two share bytes. Others must begin at the same place to count.
bool overlap(const Spec& a, const Spec& b);

void bind_spec(nb::module_& module);

}  // namespace distops::python
