// Decodes one message from each member and adds them in float32, from first to last. The sum is
// stored, or encoded once more for the allgather of a two-shot allreduce.
#include "gpu/kernels/blocks.cuh"
#include "gpu/kernels/residuals.cuh"

namespace jaxcoll::cuda {
namespace {

__device__ __forceinline__ Fragment AddTerms(const CodecRow& row, const Block& block, Extent extent,
                                             u32 members) {
  Fragment sum;
  JAXCOLL_FOR_FRAGMENT(k) sum.at[k] = -0.0f;  // Adding to this keeps even the sign of a zero.
#pragma unroll 1
  for (u32 member = 0; member < members; ++member) {
    const Fragment term = block.Decode(row.message + member * row.message_stride, extent);
    JAXCOLL_FOR_FRAGMENT(k) sum.at[k] += term.at[k];
  }
  JAXCOLL_FOR_FRAGMENT(k) sum.at[k] = k < extent.count ? sum.at[k] : 0.0f;
  return sum;
}

// Adds `part` of the error to the residual: that of any second encoding, and of the cast to the
// leaf's dtype.
__device__ __forceinline__ void AddErrorToResidual(const CodecRow& row, Extent extent,
                                                   const Fragment& sum, const Fragment& decoded,
                                                   float copies, float part) {
  const Fragment result = RoundTo(row.dtype, Saturate(row, decoded));
  Fragment residual = LoadFragment(DType::kF32, row.residual, extent);
  const float factor = part * Unscale(row);
  JAXCOLL_FOR_FRAGMENT(k) {
    const float dropped = residual.at[k] + (sum.at[k] - copies * result.at[k]) * factor;
    residual.at[k] = codec::IsFinite(dropped) ? dropped : 0.0f;
  }
  StoreFragment(DType::kF32, row.residual, extent, residual);
}

}  // namespace

JAXCOLL_KERNEL(jaxcoll_sum, CodecRow) {
  const u32 members = table.context.members;
  const float copies = table.context.op == Op::kMean ? static_cast<float>(members) : 1.0f;
  const float share = 1.0f / copies;
  ForEachBlock(table, [&](const CodecRow& row, const Block& block, Address leaf, Address) {
    const auto add_terms = [&](Extent extent) { return AddTerms(row, block, extent, members); };
    if (row.encoded_sum == 0) {
      return block.ForEachFragment([&](Extent extent) {
        const Fragment sum = add_terms(extent);
        Fragment result;
        JAXCOLL_FOR_FRAGMENT(k) result.at[k] = sum.at[k] * share;
        StoreFragment(row.dtype, leaf, extent, Saturate(row, result));
        if (row.residual == 0) return;
        if (row.dtype != DType::kF32) {  // A float32 result drops nothing more.
          AddErrorToResidual(row, extent, sum, result, copies, 1.0f / static_cast<float>(members));
        }
        CheckResult(row, extent, RoundTo(row.dtype, Saturate(row, result)));
      });
    }
    block.Encode(row.encoded_sum, members, share, add_terms,
                 [&](Extent extent, const Fragment& sum, const Fragment& decoded) {
                   if (row.residual != 0)
                     AddErrorToResidual(row, extent, sum, decoded, copies, 1.0f);
                 });
  });
}

}  // namespace jaxcoll::cuda
