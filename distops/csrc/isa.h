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

// A float SUM or AVG that is made in parts, of dtype `wide`. A function is null if it would only
// copy. `bytes` are those of the operands or the results.
struct PartialSum {
  DType wide = DType::Float32;
  void (*widen)(const char* operands, char* parts, size_t bytes) = nullptr;
  void (*finish)(const char* totals, char* results, size_t bytes, int ranks) = nullptr;
};

struct Loops {
  Fold (*find_fold)(DType, ReduceOp);  // null where the operation is not defined on the dtype
  PartialSum (*find_partial_sum)(DType, ReduceOp);
  Copy copy;
  Copy stream;  // writes past the caches, without first reading the lines that it replaces
  // Calls a fold so that `copy` is written past the caches. It uses up `sources`.
  void (*fold_and_stream)(Fold, const char** sources, int count, char* dst, char* copy,
                          size_t bytes);
};

// The position of the chosen set among baseline, avx2 and avx512.
extern int chosen_instruction_set;

// Declares the table `name`, which a file in loops/ defines once for each instruction set, and the
// function that returns the chosen set's.
#ifdef __x86_64__
#define DISTOPS_VARIANTS(name) {&baseline::name, &avx2::name, &avx512::name}
#else
#define DISTOPS_VARIANTS(name) {&baseline::name}
#endif
#define DISTOPS_DECLARE_LOOPS(Table, name, getter)                     \
  namespace baseline {                                                 \
  extern const Table name;                                             \
  }                                                                    \
  namespace avx2 {                                                     \
  extern const Table name;                                             \
  }                                                                    \
  namespace avx512 {                                                   \
  extern const Table name;                                             \
  }                                                                    \
  inline const Table& getter() {                                       \
    static constexpr const Table* variants[] = DISTOPS_VARIANTS(name); \
    return *variants[chosen_instruction_set];                          \
  }

DISTOPS_DECLARE_LOOPS(Loops, kLoops, loops)

// Whether the processor's string instruction replaces whole lines without fetching them, so that it
// does not matter which core held them.
extern const bool has_fast_strings;

// Those that this processor can run, the fastest last.
std::vector<std::string> instruction_sets();
std::string instruction_set();
void use_instruction_set(const std::string& name);

}  // namespace distops
