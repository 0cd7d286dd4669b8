#include "kernels/walk.h"

#include <algorithm>
#include <cstdlib>

namespace distops {
namespace {

// Less than this in the two dimensions together, and a leaf's overhead would outweigh its work.
constexpr intptr_t kSmallLeaf = 64;
constexpr intptr_t kNarrowTile = 16;

// A broadcast dimension counts as outermost, so that the others stay contiguous.
size_t distance(const Dim& dim) { return static_cast<size_t>(std::abs(dim.stride)) - 1; }

bool is_small(const Dim& a, const Dim& b) {
  return a.length < kSmallLeaf && a.length * std::min(b.length, kSmallLeaf) < kSmallLeaf;
}

}  // namespace

void Dims::add(Dim dim) {
  if (dim.length == 1) return;
  int at = count_++;
  for (; at > 0 && distance(dims_[at - 1]) >= distance(dim); --at) dims_[at] = dims_[at - 1];
  dims_[at] = dim;
}

void Dims::merge_neighbours() {
  for (int outer = count_ - 1; outer > 0; --outer) {
    Dim& inner = dims_[outer - 1];
    if (dims_[outer].stride == inner.stride * inner.length &&
        dims_[outer].out_stride == inner.out_stride * inner.length) {
      inner.length *= take(outer).length;
    }
  }
}

Dim Dims::take(int which) {
  if (empty()) return {1, 0, 0};
  const Dim taken = dims_[which];
  std::copy(dims_ + which + 1, dims_ + count_, dims_ + which);
  --count_;
  return taken;
}

int Dims::longest() const {
  return static_cast<int>(std::ranges::max_element(dims_, dims_ + count_, {}, &Dim::length) -
                          dims_);
}

size_t Dims::volume() const {
  size_t volume = 1;
  for (int i = 0; i < count_; ++i) volume *= dims_[i].length;
  return volume;
}

Offsets Dims::locate(size_t index) const {
  Offsets offsets;
  for (int i = 0; i < count_; ++i) {
    const intptr_t place = index % dims_[i].length;
    index /= dims_[i].length;
    offsets.in += place * dims_[i].stride;
    offsets.out += place * dims_[i].out_stride;
  }
  return offsets;
}

Dim Dims::innermost_of_input() const {
  if (empty()) return {1, 0, 0};
  Dim inner = dims_[0];
  for (int i = 1; i < count_ && dims_[i].stride == inner.stride * inner.length; ++i)
    inner.length *= dims_[i].length;
  return inner;
}

Walk::Walk(const View& x, uint64_t axes, const View& out) {
  const bool keeps_dims = out.ndim() == x.ndim();
  for (int dim = 0, out_dim = 0; dim < x.ndim(); ++dim) {
    const bool is_reduced = axes >> dim & 1;
    (is_reduced ? other_reduced : other_kept)
        .add({x.shape[dim], x.strides[dim], is_reduced ? 0 : out.strides[out_dim]});
    out_dim += keeps_dims || !is_reduced;
  }
  other_reduced.merge_neighbours();
  const Dim inner = other_kept.innermost_of_input();
  const bool run_is_futile = !other_reduced.empty() && is_small(other_reduced[0], inner);
  run = other_reduced.take(run_is_futile ? other_reduced.longest() : 0);
  by_columns = distance(inner) < distance(run) && inner.length >= std::min(kNarrowTile, run.length);

  other_kept.merge_neighbours();
  const bool tile_is_futile = !other_kept.empty() && is_small(other_kept[0], run);
  tile = other_kept.take(tile_is_futile ? other_kept.longest() : 0);
}

}  // namespace distops
