#include "isa.h"

#include <stdexcept>

namespace distops {

namespace baseline {
extern const Loops kLoops;
}
namespace avx2 {
extern const Loops kLoops;
}
namespace avx512 {
extern const Loops kLoops;
}

namespace {

struct InstructionSet {
  const char* name;
  const Loops* loops;
};

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets{{"baseline", &baseline::kLoops}};
#ifdef __x86_64__
  __builtin_cpu_init();
  // Every processor with AVX2 has F16C.
  if (__builtin_cpu_supports("avx2")) sets.push_back({"avx2", &avx2::kLoops});
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back({"avx512", &avx512::kLoops});
  }
#endif
  return sets;
}

const std::vector<InstructionSet> usable = detect();
InstructionSet chosen = usable.back();

}  // namespace

const Loops& loops() { return *chosen.loops; }

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : usable) names.push_back(set.name);
  return names;
}

std::string instruction_set() { return chosen.name; }

void use_instruction_set(const std::string& name) {
  for (const InstructionSet& set : usable) {
    if (name != set.name) continue;
    chosen = set;
    return;
  }
  throw std::invalid_argument("this processor cannot run the instruction set '" + name + "'");
}

}  // namespace distops
