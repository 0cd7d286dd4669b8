// The members of one instruction set's Loops.
#pragma once

#include "isa.h"

namespace distops::DISTOPS_ISA {

Fold find_fold(DType dtype, ReduceOp op);
void copy(char* dst, const char* src, size_t bytes);
void stream(char* dst, const char* src, size_t bytes);

}  // namespace distops::DISTOPS_ISA
