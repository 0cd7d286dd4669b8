// Cuts the index space of an elementwise call into boxes that fit the first-level cache.
#pragma once

#include <array>

#include "kernels/view.h"

namespace distops {

constexpr int kOperands = 3;  // a, b and the result
constexpr int kResult = 2;
constexpr intptr_t kTileBytes = 16 << 10;
// A row this long pays for a call of the loop.
constexpr intptr_t kLongRowBytes = 1024;

using Operands = std::array<const View*, kOperands>;

class Tiling {
 public:
  struct Dim {
    intptr_t length;
    intptr_t strides[kOperands];
    intptr_t extent;  // of a whole tile
    intptr_t tiles;
  };

  struct Tile {
    char* data[kOperands];
    intptr_t extents[kMaxDims];  // of the first depth() dimensions
    intptr_t size;
  };

  // With `by_address`, each tile of the result lies wholly after the one before it.
  Tiling(const Operands& operands, bool by_address);

  // Innermost first. A tile spans the first depth() of them.
  const Dim& dim(int index) const { return dims_[index]; }
  int depth() const { return depth_; }

  size_t tiles() const { return tiles_; }
  size_t tile_size() const { return tile_size_; }
  void locate(size_t index, Tile& tile) const;

  // Whether a loop can run on the operand's tiles where they lie.
  bool is_contiguous(int operand) const { return contiguous_[operand]; }
  // Whether the operand's neighbours in memory lie along dimension 1, not 0.
  bool is_transposed(int operand) const;

 private:
  void sort_dims(const Operands& operands);
  void merge_dims();
  bool bring_in_transposed_dim();
  bool takes_rows_singly(intptr_t element_bytes) const;
  void choose_extents(intptr_t element_bytes, bool transposes);
  bool lies_contiguous(const View& view, int operand) const;

  char* origins_[kOperands];
  bool contiguous_[kOperands];
  Dim dims_[kMaxDims];
  int ndim_ = 0, depth_ = 0;
  size_t tiles_ = 1, tile_size_ = 1;
};

}  // namespace distops
