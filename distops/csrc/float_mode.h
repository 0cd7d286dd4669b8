#pragma once

#include <cstdint>

namespace distops {

// Rounds to nearest and keeps denormals while it lives. A library built with fast-math may have
// switched the thread to flushing them, on some ranks only.
class StandardFloatMode {
 public:
  StandardFloatMode() : saved_(read()) {
    if (saved_ & kNonStandard) write(saved_ & ~kNonStandard);
  }
  ~StandardFloatMode() {
    if (saved_ & kNonStandard) write(saved_);
  }
  StandardFloatMode(const StandardFloatMode&) = delete;

 private:
#ifdef __x86_64__
  static constexpr uint64_t kNonStandard = 0xe040;  // MXCSR: FTZ, rounding, DAZ
  static uint64_t read() { return __builtin_ia32_stmxcsr(); }
  static void write(uint64_t mode) { __builtin_ia32_ldmxcsr(static_cast<unsigned>(mode)); }
#else
  static constexpr uint64_t kNonStandard = 0x1c80000;  // FPCR: FZ, rounding, FZ16
  static uint64_t read() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#endif
  const uint64_t saved_;
};

}  // namespace distops
