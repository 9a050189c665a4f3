// Top-k's two passes over a gradient. jaxcoll/_src/compression/topk.py states the results.
#pragma once

#include <span>

#include "cpu/kernels/kernels.h"

namespace jaxcoll {

// Adds `scale` times the residual to `values`, and finds as many of the largest in magnitude as
// `indices` has room for, in the order in which they lie. Of equal ones, the first are taken.
void SelectLargest(const Kernels&, std::span<float> values, const float* residual, float scale,
                   float* largest, std::span<i32> indices);

// Sets the residual, unless it is null, to `values` divided by `scale`, and to zero at `own`. Then
// replaces `values` by `start`, and adds each term at its index, in order. Indices come from other
// processes, so those outside `values` are passed over.
void SumSelections(const Kernels&, std::span<float> values, float* residual, float scale,
                   std::span<const i32> own, float start, const float* terms,
                   std::span<const i32> indices);

// The loops behind these.

// The bits of a magnitude order as it does, with NaN above all others.
JAXCOLL_INLINE i32 MagnitudeBits(float x) { return BitCast<i32>(x) & 0x7fffffff; }

struct TopKKernels {
  // Adds `scale` times the residual, unless it is null. Then sets a bit of `marks` for each value,
  // if its MagnitudeBits are above `threshold`.
  void (*add_and_mark)(float* values, const float* residual, float scale, u64 count, i32 threshold,
                       u32* marks);
  // Sets the residual to `values` divided by `scale`, and `values` to `start`.
  void (*move_to_residual)(float* values, float* residual, float scale, u64 count, float start);
};

}  // namespace jaxcoll
