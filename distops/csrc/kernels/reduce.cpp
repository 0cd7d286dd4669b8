// Results are worked out a tile at a time. A tile's elements are cut into leaves, whose totals meet
// in a binary tree. Threads take whole tiles, or whole subtrees, so their number changes no bit.

#include "kernels/reduce.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

#include "kernels/walk.h"
#include "parallel.h"

namespace distops {
namespace {

constexpr size_t kTaskBytes = 64 << 10;
constexpr size_t kGatherBytes = 128 << 10;
constexpr size_t kSubtreeTotalsBytes = 1 << 20;
constexpr size_t kTasksPerThread = 4;
constexpr size_t kLargestItem = 16;

constexpr size_t divide_up(size_t n, size_t unit) { return (n + unit - 1) / unit; }

struct alignas(64) Line {
  char bytes[64];
};

char* room_in(std::vector<Line>& lines, size_t bytes) {
  if (lines.size() * sizeof(Line) < bytes) lines.resize(divide_up(bytes, sizeof(Line)));
  return reinterpret_cast<char*>(lines.data());
}

// Adds up totals pairwise as they come, holding one for each 1 in the count so far.
class Cascade {
 public:
  Cascade(const Reducer& reducer, char* room, size_t slot_bytes, size_t width)
      : reducer_(reducer), top_(room), slot_bytes_(slot_bytes), width_(width) {}

  char* next() const { return top_; }

  void push() {
    top_ += slot_bytes_;
    for (size_t carry = pushed_++; carry & 1; carry >>= 1) collapse();
  }

  const char* total() {
    for (int held = std::popcount(pushed_); held > 1; --held) collapse();
    return top_ - slot_bytes_;
  }

 private:
  void collapse() {
    top_ -= slot_bytes_;
    reducer_.combine(top_ - slot_bytes_, top_, width_);
  }

  const Reducer& reducer_;
  char* top_;
  const size_t slot_bytes_, width_;
  size_t pushed_ = 0;
};

class Plan {
 public:
  explicit Plan(const Reduction& reduction)
      : call_(reduction),
        reducer_(reduction.reducer),
        walk_(reduction.x, reduction.axes, reduction.out),
        item_(itemsize(reduction.x.dtype)),
        loop_item_(reduction.scale ? sizeof(float) : item_) {
    const size_t run = walk_.run.length, tile = walk_.tile.length;
    leaf_length_ = std::min(run, walk_.by_columns ? reducer_.most_rows : reducer_.longest_run);
    leaves_per_run_ = leaf_length_ == run ? 1 : divide_up(run, leaf_length_);
    leaves_ = leaves_per_run_ * walk_.other_reduced.volume();

    const Dim& along = walk_.by_columns ? walk_.tile : walk_.run;
    const Dim& across = walk_.by_columns ? walk_.run : walk_.tile;
    gathers_ = !call_.x.loops_can_use_it() || call_.scale ||
               (along.length > 1 && along.stride != item_) || across.stride % item_ != 0;
    width_ = std::min(tile, kMaxTile);
    if (tile > 1 && (gathers_ || !walk_.by_columns)) {
      // Runs that follow one another are taken whole and singly, so that memory is read in order.
      const size_t bytes = gathers_ ? kGatherBytes : kTaskBytes;
      width_ = leaves_per_run_ > 1 && !gathers_
                   ? 1
                   : std::clamp<size_t>(bytes / (leaf_length_ * loop_item_), 1, width_);
    }
    tiles_per_row_ = width_ == tile ? 1 : divide_up(tile, width_);
    tiles_ = tiles_per_row_ * walk_.other_kept.volume();
    slot_bytes_ = divide_up(width_ * reducer_.accumulator_bytes, sizeof(Line)) * sizeof(Line);
  }

  void run() const {
    const size_t tile_bytes = leaves_ * leaf_length_ * width_ * item_;
    const bool shares = tiles_ * tile_bytes >= kParallelBytes && threads() > 1;
    const size_t wanted = std::min(kTasksPerThread * threads(), kSubtreeTotalsBytes / slot_bytes_);
    if (shares && tiles_ < wanted && leaves_ > 1) return run_by_subtrees(divide_up(wanted, tiles_));
    const size_t batch = shares ? divide_up(kTaskBytes, tile_bytes) : tiles_;
    parallel_for(shares ? divide_up(tiles_, batch) : 1, [&](size_t task) {
      const Scratch room = scratch();
      for (size_t index = task * batch; index < std::min(tiles_, (task + 1) * batch); ++index) {
        const Tile tile = locate(index);
        finish(tile, subtree(tile, 0, leaves_, room), room);
      }
    });
  }

 private:
  struct Tile {
    const char* data;
    char* out;
    size_t width;
  };

  struct Scratch {
    char *cascade, *results, *gathered;
  };

  Scratch scratch() const {
    thread_local std::vector<Line> lines;
    const size_t cascade = (std::bit_width(leaves_) + 1) * slot_bytes_,
                 results = width_ * kLargestItem;
    const bool may_gather = gathers_ || !walk_.by_columns;
    const size_t length = gathers_ ? leaf_length_ : std::min(leaf_length_, kShortRun);
    char* const room =
        room_in(lines, cascade + results + may_gather * width_ * length * loop_item_);
    return {room, room + cascade, room + cascade + results};
  }

  Tile locate(size_t index) const {
    const size_t row = tiles_per_row_ == 1 ? index : index / tiles_per_row_;
    const intptr_t first = (index - row * tiles_per_row_) * width_;
    const Offsets at = walk_.other_kept.locate(row);
    return {call_.x.data + at.in + first * walk_.tile.stride,
            call_.out.data + at.out + first * walk_.tile.out_stride,
            std::min<size_t>(width_, walk_.tile.length - first)};
  }

  // Few results with many elements each: threads take subtrees of a power of two of leaves.
  void run_by_subtrees(size_t wanted) const {
    const size_t span = std::bit_ceil(divide_up(leaves_, wanted)),
                 subtrees = divide_up(leaves_, span);
    std::vector<Line> lines;
    char* const totals = room_in(lines, tiles_ * subtrees * slot_bytes_);
    parallel_for(tiles_ * subtrees, [&](size_t task) {
      const size_t first = task % subtrees * span;
      const char* const total =
          subtree(locate(task / subtrees), first, std::min(leaves_, first + span), scratch());
      std::memcpy(totals + task * slot_bytes_, total, slot_bytes_);
    });
    parallel_for(tiles_, [&](size_t index) {
      const Tile tile = locate(index);
      const Scratch room = scratch();
      Cascade cascade(reducer_, room.cascade, slot_bytes_, tile.width);
      for (size_t task = index * subtrees; task < (index + 1) * subtrees; ++task) {
        std::memcpy(cascade.next(), totals + task * slot_bytes_, slot_bytes_);
        cascade.push();
      }
      finish(tile, cascade.total(), room);
    });
  }

  const char* subtree(const Tile& tile, size_t first_leaf, size_t end, const Scratch& room) const {
    Cascade cascade(reducer_, room.cascade, slot_bytes_, tile.width);
    const intptr_t stride = (walk_.by_columns ? walk_.run : walk_.tile).stride;
    for (size_t index = first_leaf; index < end; ++index) {
      const size_t run = leaves_per_run_ == 1 ? index : index / leaves_per_run_;
      const intptr_t first = (index - run * leaves_per_run_) * leaf_length_;
      const char* const data =
          tile.data + walk_.other_reduced.locate(run).in + first * walk_.run.stride;
      Leaf leaf{data, stride, tile.width, std::min<size_t>(leaf_length_, walk_.run.length - first),
                static_cast<size_t>(first)};
      const bool has_gaps = !walk_.by_columns && leaf.length < kShortRun && leaf.count > 1 &&
                            stride != static_cast<intptr_t>(leaf.length) * item_;
      if (gathers_ || has_gaps) gather(leaf, room.gathered);
      (walk_.by_columns ? reducer_.columns : reducer_.runs)(leaf, cascade.next());
      cascade.push();
    }
    return cascade.total();
  }

  // Points `leaf` at a copy that the loops can read.
  void gather(Leaf& leaf, char* room) const {
    const intptr_t count = leaf.count, length = leaf.length;
    Dim run{length, walk_.run.stride, loop_item_ * (walk_.by_columns ? count : 1)};
    Dim tile{count, walk_.tile.stride, loop_item_ * (walk_.by_columns ? 1 : length)};
    const intptr_t stride = (walk_.by_columns ? run : tile).out_stride;
    const bool along_run = std::min(count, length) < 16 ? length > count : !walk_.by_columns;
    const Dim &inner = along_run ? run : tile, &outer = along_run ? tile : run;
    for (intptr_t i = 0; i < outer.length; ++i) {
      char* const to = room + i * outer.out_stride;
      const char* const from = leaf.data + i * outer.stride;
      if (call_.scale) {
        dequantize(to, from, inner);
      } else {
        copy_strided(to, inner.out_stride, from, inner.stride, inner.length, call_.x.dtype,
                     call_.x.swapped);
      }
    }
    leaf.data = room;
    leaf.stride = stride;
  }

  void dequantize(char* to, const char* from, Dim dim) const {
    const float scale = call_.scale;
    for (intptr_t i = 0; i < dim.length; ++i) {
      *reinterpret_cast<float*>(to + i * dim.out_stride) =
          static_cast<int8_t>(from[i * dim.stride]) * scale;
    }
  }

  void finish(const Tile& tile, const char* totals, const Scratch& room) const {
    const View& out = call_.out;
    const intptr_t out_item = itemsize(out.dtype), out_stride = walk_.tile.out_stride;
    if (call_.keeps_totals) return keep(tile, totals);
    const bool direct =
        out.loops_can_use_it() && !call_.scale && (tile.width == 1 || out_stride == out_item);
    char* const results = direct ? tile.out : room.results;
    const size_t volume = walk_.run.length * walk_.other_reduced.volume();
    reducer_.finish(results, totals, tile.width, volume);
    if (reducer_.settler) settle(*reducer_.settler, tile, results, volume);
    if (!direct && !call_.scale)
      copy_strided(tile.out, out_stride, results, out_item, tile.width, out.dtype, out.swapped);

    for (intptr_t i = 0; call_.scale && i < static_cast<intptr_t>(tile.width); ++i) {
      tile.out[i * out_stride] = quantize(reinterpret_cast<const float*>(results)[i], call_.scale);
    }
    for (intptr_t i = 0; call_.values && i < static_cast<intptr_t>(tile.width); ++i) {
      const intptr_t index = reinterpret_cast<const int32_t*>(results)[i];
      const intptr_t place = (tile.out + i * out_stride - out.data) / out_item;
      copy_strided(call_.values + place * item_, 0,
                   tile.data + i * walk_.tile.stride + index * walk_.run.stride, 0, 1,
                   call_.x.dtype, call_.x.swapped);
      if (call_.x.dtype == DType::Bool) call_.values[place] = call_.values[place] != 0;
    }
  }

  void keep(const Tile& tile, const char* totals) const {
    const size_t bytes = reducer_.accumulator_bytes, stride = walk_.tile.out_stride;
    const size_t together = stride == bytes ? tile.width : 1;
    for (size_t i = 0; i < tile.width; i += together)
      std::memcpy(tile.out + i * stride, totals + i * bytes, together * bytes);
  }

  void settle(const Settler& settler, const Tile& tile, char* results, size_t volume) const {
    for (size_t i = 0; (i = settler.find_open(results, i, tile.width)) < tile.width; ++i) {
      int64_t digits[kMostDigitBytes / sizeof(int64_t)];
      std::memset(digits, 0, settler.digit_bytes);
      add_digits(settler, call_.x, tile.data + static_cast<intptr_t>(i) * walk_.tile.stride,
                 walk_.run, walk_.other_reduced, digits);
      settler.round(results + i * item_, digits, volume);
    }
  }

  const Reduction& call_;
  const Reducer& reducer_;
  const Walk walk_;
  const intptr_t item_, loop_item_;  // the bytes of an element in x, and as the loops read it
  bool gathers_;
  size_t leaf_length_, leaves_per_run_, leaves_;
  size_t width_, tiles_per_row_, tiles_;
  size_t slot_bytes_;  // of one tile's totals
};

}  // namespace

int8_t quantize(float value, float scale) {
  const float steps = std::nearbyint(value / scale);
  return static_cast<int8_t>(steps >= -128 ? std::min(steps, 127.0f) : -128);  // NaN fails the test
}

void reduce(const Reduction& reduction) { Plan(reduction).run(); }

void add_digits(const Settler& settler, const View& x, const char* first, Dim run,
                const Dims& others, void* digits) {
  constexpr intptr_t kGathered = 256;
  const intptr_t item = itemsize(x.dtype), most = x.loops_can_use_it() ? run.length : kGathered;
  alignas(kLargestItem) char gathered[kGathered * kLargestItem];
  for (size_t index = 0, runs = others.volume(); index < runs; ++index) {
    for (intptr_t done = 0; done < run.length; done += most) {
      const char* const from = first + others.locate(index).in + done * run.stride;
      const size_t count = std::min(most, run.length - done);
      if (x.loops_can_use_it()) {
        settler.add(digits, from, run.stride, count);
      } else {
        copy_strided(gathered, item, from, run.stride, count, x.dtype, x.swapped);
        settler.add(digits, gathered, item, count);
      }
    }
  }
}

}  // namespace distops
