#include "comm/pieces.h"

namespace distops::python {
namespace {

nb::object slice_of(nb::handle array, int axis, npy_intp start, npy_intp length) {
  nb::list index;
  for (int dim = 0; dim < axis; ++dim) index.append(nb::slice(nb::none(), nb::none(), nb::none()));
  index.append(nb::slice(start, start + length));
  return array[nb::tuple(index)];
}

}  // namespace

void Pieces::scatter() {
  Piece& piece = pieces_.back();
  Scattered& parts = *scattered_.emplace_back(std::unique_ptr<Scattered>(new Scattered));
  parts.add(piece.data, piece.bytes);
  piece = {nullptr, piece.bytes, &parts};
}

Pieces& Pieces::add_slice(const Buffer& buffer, int axis, npy_intp start, npy_intp length) {
  const size_t unit = buffer.bytes(axis), bytes = axis < 0 ? unit : unit * length;
  if (bytes == 0) return *this;
  const bool is_contiguous = buffer.is_contiguous && is_outermost(buffer, axis);
  if (buffer.on_gpu()) {
    gpu_arrays_.push_back(axis < 0 ? buffer.owner : slice_of(buffer.owner, axis, start, length));
    is_contiguous_ &= is_contiguous;
    pieces_.back().bytes += bytes;
  } else if (is_contiguous) {
    add(buffer.data + start * unit, bytes, buffer.owner);
  } else {
    Dims shape = buffer.shape;
    if (axis >= 0) shape[axis] = length;
    scattered().add(buffer.data + (axis < 0 ? 0 : start * buffer.strides[axis]), buffer.itemsize,
                    shape, buffer.strides);
    pieces_.back().bytes += bytes;
  }
  return *this;
}

void Pieces::cut(const Buffer& buffer, int axis, Shape lengths) {
  if (buffer.on_gpu() && is_outermost(buffer, axis)) {
    gpu_arrays_.push_back(buffer.owner);
    is_contiguous_ &= buffer.is_contiguous;
    for (npy_intp length : lengths) next().pieces_.back().bytes = buffer.bytes(axis) * length;
    return;
  }
  npy_intp start = 0;
  for (npy_intp length : lengths) {
    next().add_slice(buffer, axis, start, length);
    start += length;
  }
}

}  // namespace distops::python
