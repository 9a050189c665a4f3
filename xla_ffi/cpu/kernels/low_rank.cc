#include "cpu/kernels/low_rank.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/call.h"

namespace jaxcoll {
namespace {

// With rows of zeros after it, up to a multiple of kRanksAtOnce.
std::vector<float> TransposeRight(LowRankShape shape, const float* right) {
  std::vector<float> transposed(RoundUp(shape.rank, kRanksAtOnce) * shape.columns);
  for (u64 k = 0; k < shape.rank; ++k) {
    for (u64 j = 0; j < shape.columns; ++j) {
      transposed[k * shape.columns + j] = right[j * shape.rank + k];
    }
  }
  return transposed;
}

float PowerOfTwo(int exponent) { return BitCast<float>(static_cast<u32>(exponent + 127) << 23); }

// Rounds to the nearest integer, up to 2^22, without the call that std::rint is for SSE2.
float RoundSmall(float x) { return x + 0x1.8p23f - 0x1.8p23f; }

// `_split` in powersgd.py, bit for bit.
struct SplitStorage {
  SplitStorage(const float* factor, u64 rows, u64 rank, int bits, bool transposed)
      : high(rows * rank), low(rows * rank), unit(rows) {
    for (u64 i = 0; i < rows; ++i, factor += rank) {
      u32 peak = 0;
      for (u64 k = 0; k < rank; ++k) peak = std::max(peak, BitCast<u32>(factor[k]) & 0x7fffffff);
      const int exponent = std::max(static_cast<int>(peak >> 23) - 126 - bits, -126);
      unit[i] = PowerOfTwo(exponent);
      for (u64 k = 0; k < rank; ++k) {
        const u64 at = transposed ? k * rows + i : i * rank + k;
        const float scaled = factor[k] * PowerOfTwo(-exponent);
        high[at] = RoundSmall(scaled);
        low[at] = RoundSmall((scaled - high[at]) * PowerOfTwo(bits));
      }
    }
  }
  SplitFactor view() const { return {high.data(), low.data(), unit.data()}; }

  std::vector<float> high, low, unit;
};

}  // namespace

void LeftFactor(const Kernels& kernels, LowRankShape shape, float* values, const float* residual,
                float scale, const float* right, float* left) {
  kernels.low_rank.left_factor(shape, values, residual, scale, TransposeRight(shape, right).data(),
                               left);
}

void RightFactor(const Kernels& kernels, LowRankShape shape, const float* values, const float* left,
                 float* right) {
  std::vector<float> transposed(RoundUp(shape.rank, kRanksAtOnce) * shape.columns);
  kernels.low_rank.right_factor(shape, values, left, transposed.data());
  for (u64 j = 0; j < shape.columns; ++j) {
    for (u64 k = 0; k < shape.rank; ++k) *right++ = transposed[k * shape.columns + j];
  }
}

void ExpandFactors(const Kernels& kernels, LowRankShape shape, float* values, float* residual,
                   float scale, const float* left, const float* own_right, const float* right) {
  const int bits = (24 - static_cast<int>(std::bit_width(shape.rank - 1))) / 2;
  const SplitStorage split_left(left, shape.rows, shape.rank, bits, false);
  const SplitStorage split_right(right, shape.columns, shape.rank, bits, true);
  const std::vector<float> own = TransposeRight(shape, own_right);
  kernels.low_rank.expand(shape, {values, residual, scale, left, own.data(), split_left.view(),
                                  split_right.view(), PowerOfTwo(-bits)});
}

}  // namespace jaxcoll
