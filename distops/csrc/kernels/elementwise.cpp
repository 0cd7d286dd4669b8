#include "kernels/elementwise.h"

#include <algorithm>
#include <cstring>

#include "kernels/elementwise_tiling.h"
#include "parallel.h"

namespace distops {
namespace {

using Tile = Tiling::Tile;

static_assert(kElementwiseBlock * itemsize(DType::Complex128) <= kLongRowBytes,
              "a block must fit where a constant row would");

// A contiguous copy of one operand's tile.
class Stage {
 public:
  Stage(const Tiling& tiling, const Operands& operands, int operand)
      : tiling_(tiling), view_(*operands[operand]), operand_(operand) {}

  char* data() { return data_; }

  // Whether each row is so many copies of one element that a block of them should stand for it.
  bool has_constant_rows() const {
    return stride(0) == 0 && tiling_.dim(0).extent * itemsize(view_.dtype) >= kLongRowBytes;
  }

  // Returns the tile's first row, and sets `row_bytes` to the distance to the next.
  ElementwiseInput read(const Tile& tile, size_t& row_bytes) {
    const size_t bytes = itemsize(view_.dtype);
    if (!has_constant_rows()) {
      row_bytes = tile.extents[0] * bytes;
      return {tiling_.is_contiguous(operand_) ? tile.data[operand_] : gather(tile), bytes};
    }
    Tile blocks;
    blocks.data[operand_] = tile.data[operand_];
    std::copy_n(tile.extents, tiling_.depth(), blocks.extents);
    blocks.extents[0] = kElementwiseBlock;
    blocks.size = tile.size / tile.extents[0] * kElementwiseBlock;
    row_bytes = kElementwiseBlock * bytes;
    return {gather(blocks), 0};
  }

  void write(const Tile& tile) {
    const int depth = tiling_.depth(), run = run_dim(tile, depth);
    lay_out(tile, depth);
    visit(tile, depth, 1ull << run, data_, tile.data[operand_], [&](char* staged, char* stored) {
      if (depth > 1) prefetch_later_run(tile, run, stored);
      copy_strided(stored, stride(run), staged, steps_[run], tile.extents[run], view_.dtype,
                   view_.swapped);
    });
  }

 private:
  const char* gather(const Tile& tile) {
    char* const source = tile.data[operand_];
    // A broadcast operand often has the same tile again.
    if (source == held_ && tile.size == held_size_ && tile.extents[0] == held_row_) return data_;
    held_ = source, held_size_ = tile.size, held_row_ = tile.extents[0];

    int depth = tiling_.depth();
    while (depth > 1 && stride(depth - 1) == 0) --depth;
    lay_out(tile, depth);
    const Repeat repeat = elementwise_loops().find_repeat(view_.dtype);
    if (stride(0) == 0 && repeat && !view_.swapped) {
      const intptr_t rows = depth > 1 ? tile.extents[1] : 1, row_stride = depth > 1 ? stride(1) : 0;
      visit(tile, depth, 0b11, data_, source, [&](char* staged, char* stored) {
        repeat(staged, stored, row_stride, rows, tile.extents[0]);
      });
    } else {
      const int run = run_dim(tile, depth);
      visit(tile, depth, 1ull << run, data_, source, [&](char* staged, char* stored) {
        if (depth > 1) prefetch_later_run(tile, run, stored);
        copy_strided(staged, steps_[run], stored, stride(run), tile.extents[run], view_.dtype,
                     view_.swapped);
      });
    }
    // The broadcast outer dimensions are copies of what is there.
    const intptr_t bytes = tile.size * steps_[0];
    for (intptr_t filled = steps_[depth]; filled < bytes; filled *= 2) {
      std::memcpy(data_ + filled, data_, std::min(filled, bytes - filled));
    }
    return data_;
  }

  intptr_t stride(int dim) const { return tiling_.dim(dim).strides[operand_]; }

  void lay_out(const Tile& tile, int depth) {
    steps_[0] = itemsize(view_.dtype);
    for (int dim = 0; dim < depth; ++dim) steps_[dim + 1] = steps_[dim] * tile.extents[dim];
  }

  // The dimension to copy along: the one that follows memory, unless it is too short for a call.
  int run_dim(const Tile& tile, int depth) const {
    constexpr intptr_t kShortRun = 16;
    const int along_memory = tiling_.is_transposed(operand_) ? 1 : 0;
    if (tile.extents[along_memory] >= kShortRun) return along_memory;
    return static_cast<int>(std::max_element(tile.extents, tile.extents + depth) - tile.extents);
  }

  // The hardware does not foresee the jumps between short runs.
  void prefetch_later_run(const Tile& tile, int run, const char* stored) const {
    constexpr intptr_t kRunsAhead = 8, kLine = 64, kShortBytes = 1024;
    const intptr_t bytes = tile.extents[run] * stride(run);
    if (run > 1 || bytes > kShortBytes) return;
    // As an integer, since it may lie past the array's end.
    const uintptr_t later = reinterpret_cast<uintptr_t>(stored) + kRunsAhead * stride(1 - run);
    for (intptr_t at = 0; at < bytes + kLine; at += kLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(later + at));
    }
  }

  // Calls `copy` at each position of the first `depth` dimensions but those in the mask `its_dims`.
  template <class Copy>
  void visit(const Tile& tile, int depth, uint64_t its_dims, char* staged, char* stored,
             const Copy& copy) const {
    while (depth > 0 && (its_dims >> (depth - 1) & 1)) --depth;
    if (depth-- == 0) return copy(staged, stored);
    for (intptr_t i = 0; i < tile.extents[depth]; ++i) {
      visit(tile, depth, its_dims, staged + i * steps_[depth], stored + i * stride(depth), copy);
    }
  }

  alignas(64) char data_[kTileBytes + kRepeatOverrun];
  intptr_t steps_[kMaxDims + 1];  // the strides of data_
  const Tiling& tiling_;
  const View& view_;
  const int operand_;
  const char* held_ = nullptr;
  intptr_t held_size_ = 0, held_row_ = 0;
};

// A call that fits the last cache leaves its result there for the next, and a result that replaces
// an operand has had its lines read anyway.
bool is_worth_streaming(const View& a, const View& b, const View& out) {
  constexpr size_t kCachedBytes = 20 << 20;
  const size_t bytes = (a.size() + b.size()) * itemsize(a.dtype) + out.size() * itemsize(out.dtype);
  return bytes > kCachedBytes && out.data != a.data && out.data != b.data;
}

}  // namespace

void elementwise(ElementwiseLoop loop, const View& a, const View& b, const View& out,
                 WriteOrder order) {
  if (out.size() == 0) return;
  const Operands operands{&a, &b, &out};
  const bool ordered = order != WriteOrder::Any;
  const Tiling tiling(operands, ordered);
  const size_t tiles = tiling.tiles();
  const size_t tiles_per_task =
      ordered ? tiles : kParallelBytes / (tiling.tile_size() * itemsize(a.dtype));
  const bool writes_directly = tiling.is_contiguous(kResult) && !ordered;
  const bool streams = writes_directly && is_worth_streaming(a, b, out);
  const ElementwiseLoops& loops = elementwise_loops();

  parallel_for((tiles + tiles_per_task - 1) / tiles_per_task, [&](size_t task) {
    Stage left(tiling, operands, 0), right(tiling, operands, 1), result(tiling, operands, kResult);
    const bool by_rows = left.has_constant_rows() || right.has_constant_rows();
    const size_t out_bytes = itemsize(out.dtype);
    Tile tile;
    const size_t end = std::min(tiles, (task + 1) * tiles_per_task);
    for (size_t index = task * tiles_per_task; index < end; ++index) {
      tiling.locate(order == WriteOrder::Descending ? tiles - 1 - index : index, tile);
      size_t x_row, y_row;
      ElementwiseInput x = left.read(tile, x_row), y = right.read(tile, y_row);
      char* const target = writes_directly ? tile.data[kResult] : result.data();
      const intptr_t run = by_rows ? tile.extents[0] : tile.size;
      for (intptr_t at = 0; at < tile.size; at += run) {
        if (at) x.data += x_row, y.data += y_row;
        if (streams) {
          loops.stream(loop, x, y, target + at * out_bytes, out_bytes, run);
        } else {
          loop(x, y, target + at * out_bytes, run);
        }
      }
      if (!writes_directly) result.write(tile);
    }
    if (streams) loops.finish_streaming();
  });
}

}  // namespace distops
