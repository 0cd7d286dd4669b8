#include "isa.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <algorithm>
#include <stdexcept>

namespace distops {

std::vector<std::string> instruction_sets() {
  std::vector<std::string> sets{"baseline"};
#ifdef __x86_64__
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2")) return sets;
  sets.push_back("avx2");  // every processor with AVX2 has F16C
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back("avx512");
  }
#endif
  return sets;
}

int chosen_instruction_set = static_cast<int>(instruction_sets().size()) - 1;

// Measured on AMD's Zen 5. On Zen 4 it lost to vectors.
const bool has_fast_strings = [] {
#ifdef __x86_64__
  constexpr unsigned kZen5 = 0x1a;
  unsigned version = 0, unused;
  __get_cpuid(1, &version, &unused, &unused, &unused);
  return __builtin_cpu_is("amd") && (version >> 8 & 0xf) + (version >> 20 & 0xff) >= kZen5;
#else
  return false;
#endif
}();

std::string instruction_set() { return instruction_sets()[chosen_instruction_set]; }

void use_instruction_set(const std::string& name) {
  const std::vector<std::string> sets = instruction_sets();
  const auto found = std::ranges::find(sets, name);
  if (found == sets.end()) {
    throw std::invalid_argument("this processor cannot run the instruction set '" + name + "'");
  }
  chosen_instruction_set = static_cast<int>(found - sets.begin());
}

}  // namespace distops
