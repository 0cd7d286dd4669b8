// The sources or the targets of an exchange, put together from buffers and slices of them.
#pragma once

#include "comm/buffer.h"

namespace distops::python {

class Pieces {
 public:
  // Begins the next piece, to which `add` appends.
  Pieces& next() {
    pieces_.emplace_back();
    return *this;
  }
  Pieces& add(char* data, size_t bytes, nb::handle owner = {}) {
    Piece& piece = pieces_.back();
    if (piece.bytes == 0) {
      piece = {data, bytes, nullptr, 0, owner.ptr()};
    } else if (bytes) {
      scattered().add(data, bytes);
      piece.bytes += bytes;
    }
    return *this;
  }
  Pieces& add(const Buffer& buffer) {
    if (buffer.is_contiguous && !buffer.on_gpu()) {
      return add(buffer.data, buffer.bytes(), buffer.owner);
    }
    return add_slice(buffer, -1, 0, 0);
  }
  // `describe` adds to the piece's parts.
  Pieces& add_parts(FunctionRef<void(Scattered&)> describe) {
    Scattered& parts = scattered();
    describe(parts);
    pieces_.back().bytes = parts.bytes();
    return *this;
  }
  // With an `axis` of -1, all of it.
  Pieces& add_slice(const Buffer& buffer, int axis, npy_intp start, npy_intp length);
  // Makes a piece of each length.
  void cut(const Buffer& buffer, int axis, Shape lengths);
  // Makes empty pieces until there are `count`.
  Pieces& pad(int count) {
    while (static_cast<int>(pieces_.size()) < count) next();
    return *this;
  }

  operator std::span<const Piece>() const { return pieces_; }
  bool empty() const { return pieces_.empty(); }
  const Piece& operator[](size_t at) const { return pieces_[at]; }
  size_t longest() const {
    size_t bytes = 0;
    for (const Piece& piece : pieces_) bytes = std::max(bytes, piece.bytes);
    return bytes;
  }

  // On a GPU a piece has only its length, and the memory is these CuPy arrays, in order.
  std::span<const nb::object> gpu_arrays() const { return gpu_arrays_; }
  bool is_one_contiguous_gpu_array() const { return gpu_arrays_.size() == 1 && is_contiguous_; }

 private:
  // The last piece's parts.
  Scattered& scattered() {
    if (pieces_.back().is_contiguous()) scatter();
    return *scattered_.back();
  }
  void scatter();

  SmallVector<Piece, 4> pieces_;
  SmallVector<std::unique_ptr<Scattered>, 2> scattered_;
  SmallVector<nb::object, 1> gpu_arrays_;
  bool is_contiguous_ = true;
};

// Whether the slices along `axis` lie one after the other in C order.
inline bool is_outermost(const Layout& layout, int axis) {
  return std::all_of(layout.shape.begin(), layout.shape.begin() + std::max(axis, 0),
                     [](npy_intp length) { return length == 1; });
}

}  // namespace distops::python
