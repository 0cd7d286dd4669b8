// The vector loops, and the choice of the instruction set that runs them.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "dtypes.h"

namespace distops {

// Writes ((s0 op s1) op s2)... for `bytes` of each source to `dst`, and to `copy` unless that is
// null. Either may be one of the sources, but may not overlap one in part.
using Fold = void (*)(const char* const* sources, int count, char* dst, char* copy, size_t bytes);

using Copy = void (*)(char* dst, const char* src, size_t bytes);

struct Loops {
  Fold (*find_fold)(DType, ReduceOp);  // null where the operation is not defined on the dtype
  Copy copy;
  Copy stream;  // writes past the caches, without first reading the lines that it replaces
  // In one pass, copies `staged` to `dst` and refills it from `src`.
  void (*relay)(char* dst, char* staged, const char* src, size_t bytes);
};

const Loops& loops();

// Those that this processor can run, the fastest last.
std::vector<std::string> instruction_sets();
std::string instruction_set();
void use_instruction_set(const std::string& name);

}  // namespace distops
