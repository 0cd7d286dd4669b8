// The rank fold: one pass over several sources, combined from left to right.

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "loops/blocks.h"
#include "loops/loops.h"
#include "loops/reductions.h"
#include "loops/stream_line.h"

namespace distops::DISTOPS_ISA {
namespace {

// How N stored elements become accumulators, and back.
template <int N, class Op>
struct Block {
  using T = typename Op::Element;
  static void lift(typename Op::Accumulator* lifted, const char* stored) {
    DISTOPS_ISA::lift<N, Op>(lifted, reinterpret_cast<const T*>(stored));
  }
  static void lower(char* stored, const typename Op::Accumulator* totals, int count) {
    DISTOPS_ISA::lower<N, Op>(reinterpret_cast<T*>(stored), totals, count);
  }
};

template <class Op>
constexpr bool kWidensBFloat16 = std::is_base_of_v<Operation<BFloat16>, Op>;

// A fold does not care in which order its accumulators lie. So bfloat16s are taken two to a word,
// the even ones first, and are widened by a shift or a mask in place of shuffles.
template <int N, class Op>
  requires(N > 1 && kWidensBFloat16<Op>)
struct Block<N, Op> {
  typedef u32 Word __attribute__((aligned(2), may_alias));
  static constexpr int kWords = N / 2;
  static constexpr u32 kUpper = 0xffff0000u;

  static void lift(float* __restrict lifted, const char* __restrict stored) {
    for (int i = 0; i < kWords; ++i) {
      const u32 word = reinterpret_cast<const Word*>(stored)[i];
      lifted[i] = bits_as<float>(word << 16);
      lifted[kWords + i] = bits_as<float>(word & kUpper);
    }
  }
  static void lower(char* __restrict stored, const float* __restrict totals, int count) {
    for (int i = 0; i < kWords; ++i) {
      reinterpret_cast<Word*>(stored)[i] =
          finish(totals[i], count) >> 16 | (finish(totals[kWords + i], count) & kUpper);
    }
  }
  // Rounds to nearest even. A NaN made of bfloat16s has an empty lower half, so it stays as it is.
  static u32 finish(float total, int count) {
    if (std::is_same_v<Op, FloatAvg<BFloat16>>) total = FloatAvg<float>::lower(total, count);
    const u32 bits = bits_as<u32>(total);
    return bits + 0x7fffu + (bits >> 16 & 1u);
  }
};

// Folds whole blocks of N elements from byte `at` on, and returns where it stopped. A block is read
// from every source before it is written, so a destination may be a source.
template <int N, class Op, class Count>
inline size_t fold_blocks(const char* const* sources, Count count, char* dst, char* copy, size_t at,
                          size_t end) {
  using B = Block<N, Op>;
  constexpr size_t kBytes = N * sizeof(typename Op::Element);
  for (; at + kBytes <= end; at += kBytes) {
    for (size_t line = 0; line + kLine <= kBytes; line += kLine) claim_ahead(dst, at + line, end);
    typename Op::Accumulator total[N], next[N];
    B::lift(total, sources[0] + at);
    for (int source = 1; source < count; ++source) {
      B::lift(next, sources[source] + at);
      for (int i = 0; i < N; ++i) total[i] = Op::apply(total[i], next[i]);
    }
    B::lower(dst + at, total, count);
    if (copy) B::lower(copy + at, total, count);
  }
  return at;
}

template <class Op>
void fold(const char* const* sources, int count, char* dst, char* copy, size_t bytes) {
  // GCC unrolls loops of up to 16 turns before it vectorises, and then does so badly.
  constexpr int kBlock = sizeof(typename Op::Element) == 1 || kWidensBFloat16<Op> ? 64 : 32;
  using T = typename Op::Element;
  if (count == 1 && !copy && std::is_same_v<T, typename Op::Accumulator> && sizeof(T) > 1) {
    return dst == sources[0] ? void() : DISTOPS_ISA::copy(dst, sources[0], bytes);
  }
  size_t at = 0;
  // Without a loop over the sources, the totals stay in registers.
  if constexpr (std::is_same_v<typename Op::Accumulator, float>) {
    if (count == 2) {
      const char* const pair[] = {sources[0], sources[1]};
      at = fold_blocks<kBlock, Op>(pair, std::integral_constant<int, 2>(), dst, copy, at, bytes);
    }
  }
  at = fold_blocks<kBlock, Op>(sources, count, dst, copy, at, bytes);
  fold_blocks<1, Op>(sources, count, dst, copy, at, bytes);
}

struct Folds {
  template <class Op>
  static constexpr Fold of = fold<Op>;
};

template <class T>
Fold bitwise_fold(ReduceOp op) {
  return op == ReduceOp::BitAnd  ? fold<BitAnd<T>>
         : op == ReduceOp::BitOr ? fold<BitOr<T>>
                                 : fold<BitXor<T>>;
}

}  // namespace

Fold find_fold(DType dtype, ReduceOp op) {
  if (op < ReduceOp::BitAnd) return find_reduction<Folds>(dtype, op);
  if (dtype == DType::Bool) return bitwise_fold<Bool>(op);
  return dtype <= DType::UInt64 ? bitwise_fold<u8>(op) : nullptr;
}

// Short runs keep memory's reads and writes under way together.
void fold_and_stream(Fold fold, const char** sources, int count, char* dst, char* copy,
                     size_t bytes) {
  constexpr size_t kRun = 1024;
  const size_t ragged = std::min(bytes, -reinterpret_cast<uintptr_t>(copy) % kLine);
  size_t streamed = ragged;
  for (size_t folded = 0; folded < bytes;) {
    const size_t run = std::min(kRun, bytes - folded);
    fold(sources, count, dst + folded, nullptr, run);
    folded += run;
    for (int source = 0; source < count; ++source) sources[source] += run;
    for (; streamed + kLine <= folded; streamed += kLine)
      stream_line(copy + streamed, dst + streamed);
  }
  finish_streaming();
  std::memcpy(copy, dst, ragged);
  std::memcpy(copy + streamed, dst + streamed, bytes - streamed);
}

}  // namespace distops::DISTOPS_ISA
