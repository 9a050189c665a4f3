// The table of one instruction set's kernels.
#include "cpu/kernels/kernels.h"

namespace jaxcoll::JAXCOLL_ISA {

void Reduce(const Reduction& reduction);
void Copy(std::byte* to, const std::byte* from, u64 bytes, bool stream);
void SwapMessage(const Swap& swap);
void Widen(DType dtype, const std::byte* from, u64 count, float* to);
void Narrow(DType dtype, const float* from, u64 count, std::byte* to);
u64 PackSums(const float* from, u64 count, std::byte* to, u64 room);
u64 UnpackSums(const std::byte* from, u64 bytes, u64 count, float* to);
extern const CodecKernels kCodecKernels;
extern const LowRankKernels kLowRankKernels;
extern const TopKKernels kTopKKernels;

extern const Kernels kKernels;
const Kernels kKernels = {
    .instruction_set = JAXCOLL_ISA_NAME,
    .reduce = Reduce,
    .copy = Copy,
    .swap = SwapMessage,
    .widen = Widen,
    .narrow = Narrow,
    .pack_sums = PackSums,
    .unpack_sums = UnpackSums,
    .codec = kCodecKernels,
    .low_rank = kLowRankKernels,
    .top_k = kTopKKernels,
};

}  // namespace jaxcoll::JAXCOLL_ISA
