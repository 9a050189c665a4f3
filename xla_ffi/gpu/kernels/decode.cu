// Unpacks compressed leaves: decodes them straight from the messages that NCCL received.
#include "gpu/kernels/blocks.cuh"
#include "gpu/kernels/residuals.cuh"

namespace jaxcoll::cuda {

JAXCOLL_KERNEL(jaxcoll_decode, CodecRow) {
  ForEachBlock(table, [&](const CodecRow& row, const Block& block, Address leaf, Address message) {
    block.ForEachFragment([&](Extent extent) {
      const Fragment values = Saturate(row, block.Decode(message, extent));
      StoreFragment(row.dtype, leaf, extent, values);
      if (row.residual != 0) CheckResult(row, extent, RoundTo(row.dtype, values));
    });
  });
}

}  // namespace jaxcoll::cuda
