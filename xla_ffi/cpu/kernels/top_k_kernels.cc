// Top-k's loops over a whole gradient.
#include "cpu/kernels/top_k.h"

namespace jaxcoll::JAXCOLL_ISA {
namespace {

// A table, since only some instruction sets can shift each lane by its own count.
constexpr struct SingleBits {
  constexpr SingleBits() {
    for (u32 i = 0; i < 32; ++i) at[i] = 1u << i;
  }
  u32 at[32] = {};
} kSingleBits;

JAXCOLL_INLINE u32 AddAndMarkWord(float* __restrict values, const float* __restrict residual,
                                  float scale, u64 count, i32 threshold) {
  if (residual != nullptr) {
    for (u64 i = 0; i < count; ++i) values[i] += residual[i] * scale;
  }
  u32 word = 0;
  for (u64 i = 0; i < count; ++i) {
    word |= kSingleBits.at[i] & -static_cast<u32>(MagnitudeBits(values[i]) > threshold);
  }
  return word;
}

void AddAndMark(float* values, const float* residual, float scale, u64 count, i32 threshold,
                u32* marks) {
  for (; count >= 32; count -= 32, values += 32, residual += residual ? 32 : 0) {
    *marks++ = AddAndMarkWord(values, residual, scale, 32, threshold);
  }
  if (count > 0) *marks = AddAndMarkWord(values, residual, scale, count, threshold);
}

void MoveToResidual(float* __restrict values, float* __restrict residual, float scale, u64 count,
                    float start) {
  for (u64 i = 0; i < count; ++i) {
    residual[i] = values[i] / scale;
    values[i] = start;
  }
}

}  // namespace

extern const TopKKernels kTopKKernels;
const TopKKernels kTopKKernels = {AddAndMark, MoveToResidual};

}  // namespace jaxcoll::JAXCOLL_ISA
