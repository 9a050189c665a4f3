#include "cpu/kernels/kernels.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace jaxcoll {

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

std::vector<const Kernels*> SupportedKernels() {
  std::vector<const Kernels*> supported;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    supported.push_back(&avx512::kKernels);
  }
  // Every processor with AVX2 has F16C too.
  if (__builtin_cpu_supports("avx2")) supported.push_back(&avx2::kKernels);
#endif
  supported.push_back(&baseline::kKernels);
  return supported;
}

const Kernels& BestKernels() {
  static const Kernels& best = *SupportedKernels().front();
  return best;
}

namespace {

#if defined(__x86_64__)
constexpr u64 kFlushToZero = 0x8040;
u64 FloatControl() { return _mm_getcsr(); }
void SetFloatControl(u64 control) { _mm_setcsr(control); }
#elif defined(__aarch64__)
constexpr u64 kFlushToZero = 1 << 24;
u64 FloatControl() {
  u64 control;
  asm volatile("mrs %0, fpcr" : "=r"(control));
  return control;
}
void SetFloatControl(u64 control) { asm volatile("msr fpcr, %0" : : "r"(control)); }
#else
#error "jaxcoll supports x86-64 and AArch64, as jaxlib does"
#endif

}  // namespace

IeeeArithmetic::IeeeArithmetic() : saved_(FloatControl()) {
  SetFloatControl(saved_ & ~kFlushToZero);
}

IeeeArithmetic::~IeeeArithmetic() { SetFloatControl(saved_); }

FlushToZero::FlushToZero() : saved_(FloatControl()) { SetFloatControl(saved_ | kFlushToZero); }

FlushToZero::~FlushToZero() { SetFloatControl(saved_); }

}  // namespace jaxcoll
