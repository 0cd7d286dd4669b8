// Moves fixed-size blocks between stored elements and accumulators, which the compiler keeps in
// vector registers.
#pragma once

#ifdef __F16C__
#include <immintrin.h>
#endif

#include <cstddef>
#include <type_traits>

#include "ops.h"

namespace distops::DISTOPS_ISA {

#ifdef __AVX512F__
constexpr size_t kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr size_t kVectorBytes = 32;
#else
constexpr size_t kVectorBytes = 16;
#endif

template <int N, class A, class T>
inline void load(A* __restrict wide, const T* __restrict stored) {
  for (int i = 0; i < N; ++i) wide[i] = static_cast<A>(widen(stored[i]));
}

template <int N, class T, class A>
inline void store(T* __restrict stored, const A* __restrict wide) {
  for (int i = 0; i < N; ++i) stored[i] = narrow<T>(wide[i]);
}

// Compilers do not vectorise conversions of halves into the instructions made for them.
#ifdef __AVX512F__
template <int N>
  requires(N % 16 == 0)
inline void load(float* __restrict wide, const Half* __restrict stored) {
  for (int i = 0; i < N; i += 16) {
    const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(stored + i));
    _mm512_storeu_ps(wide + i, _mm512_maskz_cvtph_ps(0xffff, halves));
  }
}

template <int N>
  requires(N % 16 == 0)
inline void store(Half* __restrict stored, const float* __restrict wide) {
  for (int i = 0; i < N; i += 16) {
    const __m256i halves =
        _mm512_maskz_cvtps_ph(0xffff, _mm512_loadu_ps(wide + i), _MM_FROUND_TO_NEAREST_INT);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(stored + i), halves);
  }
}
#elif defined(__F16C__)
template <int N>
  requires(N % 8 == 0)
inline void load(float* __restrict wide, const Half* __restrict stored) {
  for (int i = 0; i < N; i += 8) {
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(stored + i));
    _mm256_storeu_ps(wide + i, _mm256_cvtph_ps(halves));
  }
}

template <int N>
  requires(N % 8 == 0)
inline void store(Half* __restrict stored, const float* __restrict wide) {
  for (int i = 0; i < N; i += 8) {
    const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(wide + i), _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(stored + i), halves);
  }
}
#endif

// Whether Op computes in float on halves, which have instructions of their own for converting.
template <class Op>
constexpr bool kWidensHalves =
    std::is_same_v<typename Op::Element, Half> && std::is_same_v<typename Op::Accumulator, float>;

template <int N, class Op>
inline void lift(typename Op::Accumulator* __restrict lifted,
                 const typename Op::Element* __restrict stored) {
  if constexpr (kWidensHalves<Op>) {
    load<N>(lifted, stored);
  } else {
    for (int i = 0; i < N; ++i) lifted[i] = Op::lift(stored[i]);
  }
}

template <int N, class Op>
inline void lower(typename Op::Element* __restrict stored,
                  const typename Op::Accumulator* __restrict totals, i64 count) {
  if constexpr (kWidensHalves<Op>) {
    float finished[N];
    for (int i = 0; i < N; ++i)
      finished[i] =
          std::is_same_v<Op, FloatAvg<Half>> ? FloatAvg<float>::lower(totals[i], count) : totals[i];
    store<N>(stored, finished);
  } else {
    for (int i = 0; i < N; ++i) stored[i] = Op::lower(totals[i], count);
  }
}

}  // namespace distops::DISTOPS_ISA
