#include "kernels/elementwise_tiling.h"

#include <algorithm>
#include <cstdlib>

namespace distops {
namespace {

constexpr intptr_t kCacheLine = 64;
// The row of a tile that has a transposed operand.
constexpr intptr_t kTransposedRow = 128;

intptr_t broadcast_stride(const View& view, int from_end) {
  const int dim = view.ndim() - from_end;
  return dim < 0 || view.shape[dim] == 1 ? 0 : view.strides[dim];
}

bool is_across(intptr_t row_stride, intptr_t other_stride) {
  return std::abs(row_stride) >= kCacheLine && other_stride && std::abs(other_stride) < kCacheLine;
}

}  // namespace

Tiling::Tiling(const Operands& operands, bool by_address) {
  sort_dims(operands);
  merge_dims();
  const bool transposes = !by_address && bring_in_transposed_dim();
  choose_extents(itemsize(operands[0]->dtype), transposes);
  for (int i = 0; i < kOperands; ++i) contiguous_[i] = lies_contiguous(*operands[i], i);
}

// Orders and turns the dimensions so that the result is walked upward through memory.
void Tiling::sort_dims(const Operands& operands) {
  const View& result = *operands[kResult];
  for (int i = 0; i < kOperands; ++i) origins_[i] = operands[i]->data;
  for (int from_end = 1; from_end <= result.ndim(); ++from_end) {
    Dim dim{result.shape[result.ndim() - from_end], {}, 1, 1};
    if (dim.length == 1) continue;
    const bool backward = broadcast_stride(result, from_end) < 0;
    for (int i = 0; i < kOperands; ++i) {
      const intptr_t stride = broadcast_stride(*operands[i], from_end);
      if (backward) origins_[i] += stride * (dim.length - 1);
      dim.strides[i] = backward ? -stride : stride;
    }
    int place = ndim_++;
    for (; place > 0 && dims_[place - 1].strides[kResult] > dim.strides[kResult]; --place) {
      dims_[place] = dims_[place - 1];
    }
    dims_[place] = dim;
  }
  if (ndim_ == 0) dims_[ndim_++] = {1, {}, 1, 1};
}

void Tiling::merge_dims() {
  int last = 0;
  for (int next = 1; next < ndim_; ++next) {
    bool continues = true;
    for (int i = 0; i < kOperands; ++i) {
      continues &= dims_[next].strides[i] == dims_[last].strides[i] * dims_[last].length;
    }
    if (continues) {
      dims_[last].length *= dims_[next].length;
    } else {
      dims_[++last] = dims_[next];
    }
  }
  ndim_ = last + 1;
}

// If a row takes one element from each of an operand's cache lines, makes dimension 1 the one that
// holds the rest of those lines.
bool Tiling::bring_in_transposed_dim() {
  for (int i = 0; i < kResult; ++i) {
    for (int dim = 1; dim < ndim_; ++dim) {
      if (!is_across(dims_[0].strides[i], dims_[dim].strides[i])) continue;
      std::rotate(dims_ + 1, dims_ + dim, dims_ + dim + 1);
      return true;
    }
  }
  return false;
}

// Putting rows end to end costs a copy if there are gaps between them, which long ones are spared.
bool Tiling::takes_rows_singly(intptr_t element_bytes) const {
  if (ndim_ == 1 || dims_[0].length * element_bytes < kLongRowBytes) return false;
  for (int i = 0; i < kOperands; ++i) {
    const intptr_t row = dims_[0].strides[i] * dims_[0].length, step = dims_[1].strides[i];
    // One row repeated is copied only once for many tiles, which pays if it is a small part of one.
    const bool cheap = step == 0 && ndim_ == 2 && std::abs(row) < kTileBytes / 4;
    if (row && step != row && !cheap) return true;
  }
  return false;
}

void Tiling::choose_extents(intptr_t element_bytes, bool transposes) {
  intptr_t room = kTileBytes / element_bytes;
  for (int index = 0; index < ndim_; ++index) {
    Dim& dim = dims_[index];
    dim.extent = std::min({dim.length, room, index == 0 && transposes ? kTransposedRow : room});
    dim.tiles = dim.extent == dim.length ? 1 : (dim.length - 1) / dim.extent + 1;
    if (index == 0 || dim.extent > 1) depth_ = index + 1;
    room = index == 0 && !transposes && takes_rows_singly(element_bytes) ? 1 : room / dim.extent;
    tiles_ *= dim.tiles;
    tile_size_ *= dim.extent;
  }
}

bool Tiling::lies_contiguous(const View& view, int operand) const {
  intptr_t bytes = itemsize(view.dtype);
  for (int index = 0; index < depth_; ++index) {
    const Dim& dim = dims_[index];
    if (dim.length > 1 && dim.strides[operand] != bytes) return false;
    if (dim.tiles > 1 && index + 1 < depth_) return false;
    bytes *= dim.extent;
  }
  return view.loops_can_use_it();
}

bool Tiling::is_transposed(int operand) const {
  return depth_ > 1 && is_across(dims_[0].strides[operand], dims_[1].strides[operand]);
}

void Tiling::locate(size_t index, Tile& tile) const {
  std::ranges::copy(origins_, tile.data);
  tile.size = 1;
  for (int at = 0; at < ndim_; ++at) {
    const Dim& dim = dims_[at];
    const intptr_t first = index % dim.tiles * dim.extent;
    index /= dim.tiles;
    for (int i = 0; i < kOperands; ++i) tile.data[i] += first * dim.strides[i];
    tile.size *= tile.extents[at] = std::min(dim.extent, dim.length - first);
  }
}

}  // namespace distops
