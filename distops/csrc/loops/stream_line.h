// Writes a cache line past the caches.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <cstring>

#include "loops/loops.h"

namespace distops::DISTOPS_ISA {

inline void stream_line(char* dst, const char* src) {
#if defined(__AVX512F__)
  _mm512_stream_si512(reinterpret_cast<__m512i*>(dst), _mm512_loadu_si512(src));
#elif defined(__x86_64__)
  for (size_t at = 0; at < kLine; at += sizeof(__m128i)) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(dst + at),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(src + at)));
  }
#else
  std::memcpy(dst, src, kLine);  // ARM cores notice a stream of whole lines by themselves
#endif
}

inline void finish_streaming() {
#ifdef __x86_64__
  _mm_sfence();  // streaming stores are not ordered by a later release
#endif
}

}  // namespace distops::DISTOPS_ISA
