// The members of one instruction set's Loops.
#pragma once

#include "isa.h"

namespace distops::DISTOPS_ISA {

Fold find_fold(DType dtype, ReduceOp op);
PartialSum find_partial_sum(DType dtype, ReduceOp op);
void copy(char* dst, const char* src, size_t bytes);
void stream(char* dst, const char* src, size_t bytes);
void fold_and_stream(Fold fold, const char** sources, int count, char* dst, char* copy,
                     size_t bytes);

constexpr size_t kLine = 64;

// Asks for a line well ahead of `at`, to write it. Taking a line from another core is slower than
// the hardware's own prefetching hides.
inline void claim_ahead(const char* data, size_t at, size_t end) {
  constexpr size_t kDistance = 512;
  if (at + kDistance < end) __builtin_prefetch(data + at + kDistance, 1);
}

}  // namespace distops::DISTOPS_ISA
