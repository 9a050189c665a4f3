// What a compressed allreduce does for a leaf that has a residual.
#pragma once

#include "gpu/kernels/fragments.cuh"

namespace jaxcoll::cuda {

// What turns an error in the input's units into a residual.
__device__ __forceinline__ float Unscale(const CodecRow& row) {
  return row.scale == 0 ? 1.0f : 1.0f / At<const float>(row.scale);
}

// Clears the residual wherever the result, as its dtype holds it, is not finite, and reports that.
__device__ __forceinline__ void CheckResult(const CodecRow& row, Extent extent,
                                            const Fragment& result) {
  JAXCOLL_FOR_FRAGMENT(k) {
    if (k < extent.count && !codec::IsFinite(result.at[k])) {
      At<float>(row.residual + (extent.index + k) * sizeof(float)) = 0.0f;
      if (row.overflowed != 0) At<float>(row.overflowed) = 1.0f;
    }
  }
}

}  // namespace jaxcoll::cuda
