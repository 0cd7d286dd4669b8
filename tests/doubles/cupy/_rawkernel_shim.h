// What NVRTC provides without being asked, for g++. Like NVRTC, it has no system header.
#pragma once

struct Grid {
  struct {
    unsigned x;
  } thread, block;
  void (*barrier)();
};

#ifndef GRID_RUNNER
static Grid* grid;

#define __CUDACC_RTC__
#define __global__
#define __grid_constant__
#define __launch_bounds__(threads)
#define __shared__ static  // blocks run in turn
#define __syncthreads() grid->barrier()
#define __umul64hi(a, b) static_cast<u64>(static_cast<unsigned __int128>(a) * (b) >> 64)
#define memcpy __builtin_memcpy
#define threadIdx grid->thread
#define blockIdx grid->block

extern "C" {
float fmodf(float, float), floorf(float), copysignf(float, float), powf(float, float), rintf(float);
double fmod(double, double), floor(double), copysign(double, double), pow(double, double);
double log(double), exp(double), sin(double), cos(double);
double hypot(double, double), atan2(double, double);
float fabsf(float), ceilf(float), sqrtf(float), erff(float), erfcf(float);
float expf(float), expm1f(float), logf(float), log1pf(float);
float sinf(float), cosf(float), tanf(float), asinf(float), acosf(float), atanf(float);
float sinhf(float), coshf(float), tanhf(float), asinhf(float), acoshf(float), atanhf(float);
}

// Every kernel of distops takes three pointers and a plan.
template <class Plan>
void call_with(void (*kernel)(const char*, char*, char*, Plan), char** arguments) {
  kernel(arguments[0], arguments[1], arguments[2], *reinterpret_cast<Plan*>(arguments[3]));
}
template <class Plan>
constexpr long plan_size(void (*)(const char*, char*, char*, Plan)) {
  return sizeof(Plan);
}

#define EXPORT(kernel)                                           \
  extern "C" const long kernel##_plan_size = plan_size(kernel);  \
  extern "C" void kernel##_thread(Grid* now, char** arguments) { \
    grid = now;                                                  \
    call_with(kernel, arguments);                                \
  }
#endif
