// Loads and stores for data larger than the cache, for the per-instruction-set kernels. A plain
// store first reads the line that it overwrites, which for such a result is a third of all traffic.
#pragma once

#include <cstddef>

#include "core/portable.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace jaxcoll::JAXCOLL_ISA {

constexpr u64 kLine = 64;
// Below this, the fence in FinishStreaming costs more than streaming saves.
constexpr u64 kMinStreamedBytes = 1024;

JAXCOLL_INLINE bool StartsLine(const void* address) {
  return reinterpret_cast<u64>(address) % kLine == 0;
}

// `to` starts a line. Call FinishStreaming before another thread reads it.
JAXCOLL_INLINE void StreamLine(void* to, const void* from) {
#if defined(__AVX512F__)
  _mm512_stream_si512(static_cast<__m512i*>(to), _mm512_loadu_si512(from));
#elif defined(__AVX2__)
  for (int i = 0; i < 2; ++i) {
    _mm256_stream_si256(static_cast<__m256i*>(to) + i,
                        _mm256_loadu_si256(static_cast<const __m256i*>(from) + i));
  }
#elif defined(__x86_64__)
  for (int i = 0; i < 4; ++i) {
    _mm_stream_si128(static_cast<__m128i*>(to) + i,
                     _mm_loadu_si128(static_cast<const __m128i*>(from) + i));
  }
#else
  __builtin_memcpy(to, from, kLine);  // Arm cores notice whole lines being written themselves.
#endif
}

// A memcpy of a fixed length would move only 16 bytes at a time.
template <u64 kBytes>
JAXCOLL_INLINE void CopyVectors(std::byte* to, const std::byte* from) {
#if defined(__AVX512F__)
  constexpr u64 kWidth = 64;
#elif defined(__AVX2__)
  constexpr u64 kWidth = 32;
#else
  constexpr u64 kWidth = 16;
#endif
  typedef char Vector __attribute__((vector_size(kWidth), aligned(1), may_alias));
  for (u64 i = 0; i < kBytes; i += kWidth) {
    *reinterpret_cast<Vector*>(to + i) = *reinterpret_cast<const Vector*>(from + i);
  }
}

// For a loop that reads `from` out of memory. The processor's own prefetcher stops at the end of
// each page, and falls behind in a loop that also waits for lines from another core.
JAXCOLL_INLINE void PrefetchAhead(const std::byte* from, u64 bytes) {
  constexpr u64 kDistance = 8 << 10;
  for (u64 at = 0; at < bytes; at += kLine) {
    __builtin_prefetch(from + at + kDistance, /*for writing*/ 0, /*into L2*/ 2);
  }
}

JAXCOLL_INLINE void FinishStreaming() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

}  // namespace jaxcoll::JAXCOLL_ISA
