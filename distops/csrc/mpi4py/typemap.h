// Where an MPI datatype's bytes lie. MPI/typemaps.py works that out.
#pragma once

#include "comm/pieces.h"

namespace distops::python {

struct TypeMap {
  using Pair = std::array<intptr_t, 2>;

  TypeMap(nb::str name, size_t size, intptr_t extent, nb::handle runs, nb::handle dims,
          nb::object signature, nb::object dtype);

  // The code of the elements in the first `bytes`, or 0 if they match any.
  uint32_t type(size_t bytes) const {
    return mixed && bytes ? nb::cast<uint32_t>(invoke(mixed, bytes)) : code;
  }
  bool is_contiguous(size_t count) const {
    return runs.size() == 1 && dims.empty() && (count == 1 || runs[0][1] == extent);
  }
  // Fills the last piece, which is empty.
  void add_to(Pieces& pieces, char* data, size_t count, nb::handle owner) const;

  nb::str name;
  size_t size;
  intptr_t extent;
  intptr_t lowest = 0, highest = 0;  // offsets of one element's first byte, and past its last
  std::vector<Pair> runs;            // offsets and lengths
  std::vector<Pair> dims;  // counts and strides that repeat a lone run, the outermost first
  uint32_t code = 0;
  nb::object mixed;            // gives the code, if the elements are not all of one kind
  std::optional<DType> dtype;  // if the core's arithmetic takes it
};

}  // namespace distops::python
