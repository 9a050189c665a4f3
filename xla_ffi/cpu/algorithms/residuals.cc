#include "cpu/algorithms/residuals.h"

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/outputs.h"

namespace jaxcoll {
namespace {

template <typename Bits>
bool HasNonFinite(const Leaf& leaf, Bits exponent) {
  const Bits* values = reinterpret_cast<const Bits*>(leaf.output);
  Bits found = 0;
  for (u64 i = 0; i < leaf.bytes / sizeof(Bits); ++i) found |= (values[i] & exponent) == exponent;
  return found != 0;
}

}  // namespace

void PrepareResiduals(const Call& call) {
  for (const Leaf& leaf : EncodedLeaves(call)) {
    if (leaf.feedback.overflowed != nullptr) *leaf.feedback.overflowed = 0.0f;
    for (float* const fresh : {leaf.residual, leaf.feedback.backup}) {
      if (fresh == nullptr || fresh == leaf.feedback.carried) continue;
      RequestHugePages(std::as_writable_bytes(std::span(fresh, leaf.bytes / SizeOf(leaf.dtype))));
    }
  }
}

bool StreamsResiduals(const Call& call) { return call.bytes >= 2 << 20; }

void AddCarried(const Call& call, const Leaf& leaf, float* sum) {
  const CodecKernels& kernels = BestKernels().codec;
  const u64 count = leaf.bytes / SizeOf(leaf.dtype);
  for (u64 first = 0; first < count; first += kUsualRun) {
    const RowSpan span{first, first, std::min(kUsualRun, count - first)};
    const Run run{span, leaf.encoding, leaf.dtype, leaf.feedback, StreamsResiduals(call)};
    kernels.add_carried(run, leaf.input, sum, leaf.residual);
  }
  kernels.finish_streaming();
}

void ReportOverflow(const Leaf& leaf) {
  if (leaf.dtype == DType::kF32
          ? HasNonFinite<u32>(leaf, 0x7f800000u)
          : HasNonFinite<u16>(leaf, leaf.dtype == DType::kF16 ? 0x7c00 : 0x7f80)) {
    *leaf.feedback.overflowed = 1.0f;
  }
}

}  // namespace jaxcoll
