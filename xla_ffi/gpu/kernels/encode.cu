// Packs compressed leaves: encodes them straight into the messages that NCCL sends.
#include "gpu/kernels/blocks.cuh"
#include "gpu/kernels/residuals.cuh"

namespace jaxcoll::cuda {

namespace {

__device__ __forceinline__ Fragment LoadWithCarried(const CodecRow& row, Address leaf,
                                                    Extent extent) {
  Fragment values = LoadFragment(row.dtype, leaf, extent);
  if (row.carried == 0) return values;
  const Fragment carried = LoadFragment(DType::kF32, row.carried, extent);
  const float scale = At<const float>(row.scale);
  JAXCOLL_FOR_FRAGMENT(k) values.at[k] += k < extent.count ? carried.at[k] * scale : 0.0f;
  return values;
}

}  // namespace

JAXCOLL_KERNEL(jaxcoll_encode, CodecRow) {
  ForEachBlock(table, [&](const CodecRow& row, const Block& block, Address leaf, Address message) {
    block.Encode(
        message, table.context.self, 1.0f,
        [&](Extent extent) { return LoadWithCarried(row, leaf, extent); },
        [&](Extent extent, Fragment values, const Fragment& decoded) {
          if (row.residual == 0) return;
          // Only later kernels set it.
          if (row.overflowed != 0 && extent.index == 0) At<float>(row.overflowed) = 0.0f;
          const float unscale = Unscale(row);
          JAXCOLL_FOR_FRAGMENT(k) values.at[k] = (values.at[k] - decoded.at[k]) * unscale;
          StoreFragment(DType::kF32, row.residual, extent, values);
        });
  });
}

}  // namespace jaxcoll::cuda
