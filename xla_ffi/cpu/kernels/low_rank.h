// PowerSGD's three passes over a gradient. jaxcoll/_src/compression/powersgd.py states the results.
// All matrices are float32, by rows.
#pragma once

#include "cpu/kernels/kernels.h"

namespace jaxcoll {

// A gradient of rows x columns, whose factors are rows x rank (left) and columns x rank (right).
struct LowRankShape {
  u64 rows, columns, rank;
};

// Adds `scale` times the residual to `values`, and multiplies that by `right`.
void LeftFactor(const Kernels&, LowRankShape, float* values, const float* residual, float scale,
                const float* right, float* left);

// Multiplies the transpose of `values` by `left`.
void RightFactor(const Kernels&, LowRankShape, const float* values, const float* left,
                 float* right);

// Sets the residual, unless it is null, to what `left` and `own_right` drop from `values`, divided
// by `scale`. Then replaces `values` by the product of `left` and `right`.
void ExpandFactors(const Kernels&, LowRankShape, float* values, float* residual, float scale,
                   const float* left, const float* own_right, const float* right);

// The loops behind these. Their right factors are transposed, so that they lie as a row does.

inline constexpr u64 kRanksAtOnce = 4;

// A factor as (high + low * Expansion::low_unit) * unit, with a unit for each row or column of the
// gradient. `high` and `low` are integers, so small that nothing in their products is rounded.
struct SplitFactor {
  const float *high, *low, *unit;
};

struct Expansion {
  float *values, *residual;
  float scale;
  const float *left, *own_right;
  SplitFactor split_left, split_right;
  float low_unit;
};

struct LowRankKernels {
  // For these two, `right` is padded to a multiple of kRanksAtOnce. The second adds to it.
  void (*left_factor)(LowRankShape, float* values, const float* residual, float scale,
                      const float* right, float* left);
  void (*right_factor)(LowRankShape, const float* values, const float* left, float* right);
  void (*expand)(LowRankShape, const Expansion&);
};

}  // namespace jaxcoll
