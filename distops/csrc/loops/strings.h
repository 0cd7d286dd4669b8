// Copying with the string instruction, on processors where that beats vectors.
#pragma once

#include "loops/loops.h"

namespace distops::DISTOPS_ISA {

// Only in the widest set, so that the others test the vectors on such a processor too.
// AddressSanitizer cannot see into the instruction.
inline bool uses_strings() {
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
  return has_fast_strings;
#else
  return false;
#endif
}

}  // namespace distops::DISTOPS_ISA
