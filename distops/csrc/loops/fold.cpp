// The rank fold: one pass over several sources, combined from left to right.

#include "loops/blocks.h"
#include "loops/loops.h"
#include "loops/reductions.h"

namespace distops::DISTOPS_ISA {
namespace {

// Folds whole blocks of N elements from `at` on, and returns where it stopped. A block is read
// from every source before it is written, so a destination may be a source.
template <int N, class T, class Op>
inline size_t fold_blocks(const char* const* sources, int count, T* dst, T* copy, size_t at,
                          size_t end) {
  using A = typename Op::Accumulator;
  for (; at + N <= end; at += N) {
    for (size_t line = 0; line + kLine <= N * sizeof(T); line += kLine) {
      claim_ahead(reinterpret_cast<char*>(dst), at * sizeof(T) + line, end * sizeof(T));
    }
    A total[N], next[N];
    lift<N, Op>(total, reinterpret_cast<const T*>(sources[0]) + at);
    for (int source = 1; source < count; ++source) {
      lift<N, Op>(next, reinterpret_cast<const T*>(sources[source]) + at);
      for (int i = 0; i < N; ++i) total[i] = Op::apply(total[i], next[i]);
    }
    lower<N, Op>(dst + at, total, count);
    if (copy) lower<N, Op>(copy + at, total, count);
  }
  return at;
}

template <class T, class Op>
void fold(const char* const* sources, int count, char* dst, char* copy, size_t bytes) {
  // GCC unrolls loops of up to 16 turns before it vectorises, and then does so badly.
  constexpr int kBlock = sizeof(T) == 1 ? 64 : 32;
  T* const out = reinterpret_cast<T*>(dst);
  T* const second = reinterpret_cast<T*>(copy);
  const size_t end = bytes / sizeof(T);
  const size_t at = fold_blocks<kBlock, T, Op>(sources, count, out, second, 0, end);
  fold_blocks<1, T, Op>(sources, count, out, second, at, end);
}

struct Folds {
  template <class Op>
  static constexpr Fold of = fold<typename Op::Element, Op>;
};

}  // namespace

Fold find_fold(DType dtype, ReduceOp op) { return find_reduction<Folds>(dtype, op); }

}  // namespace distops::DISTOPS_ISA
