#include "cpu/net/workspace.h"

#include <cmath>
#include <cstring>

#include "codec/scale.h"
#include "cpu/algorithms/partials.h"
#include "cpu/algorithms/residuals.h"
#include "cpu/kernels/kernels.h"

namespace jaxcoll {
namespace {

// Fresh memory costs page faults in every call, but more than this is not worth keeping.
constexpr u64 kMaxKeptScratch = 128 << 20;

// An encoded half-precision leaf becomes a float32 one for the whole call.
bool Widens(const Call& call, const Leaf& leaf) {
  return leaf.encoding.format != 0 && HasWidePartials(call, leaf);
}

u64 WidePartialBytes(const Call& call, const Leaf& leaf, int members) {
  if (leaf.encoding.format != 0 || !HasWidePartials(call, leaf)) return 0;
  return RoundUp(2 * leaf.bytes * (call.kind == Kind::kReduceScatter ? members : 1), kCacheLine);
}

u64 ScratchBytes(const Call& call, const Leaf& leaf, int members) {
  const bool scatters = call.kind == Kind::kReduceScatter;
  if (!scatters && !Widens(call, leaf)) return 0;
  return RoundUp(leaf.bytes * (scatters ? members : 1) * (Widens(call, leaf) ? 2 : 1), kCacheLine);
}

// Casts float32 results to the leaf's half-precision dtype.
void NarrowToOutput(const Leaf& leaf, const float* wide) {
  const u64 count = leaf.bytes / 2;
  BestKernels().narrow(leaf.dtype, wide, count, leaf.output);
  if (leaf.dtype != DType::kF16) return;
  u16* halves = reinterpret_cast<u16*>(leaf.output);
  for (u64 i = 0; i < count; ++i) {
    if ((halves[i] & 0x7fff) != 0x7c00) continue;  // Only an infinity can change.
    halves[i] = FloatToF16(codec::SaturateFloat16(wide[i], leaf.encoding.float16_limit));
  }
}

// Every member has the same sum, and keeps this `share` of what its cast to the output dropped.
void KeepWhatTheCastDropped(const Leaf& leaf, const float* wide, float share) {
  constexpr u64 kTile = 1024;
  const u64 count = leaf.bytes / 2;
  if (leaf.feedback.scale != nullptr) share /= *leaf.feedback.scale;
  for (u64 first = 0; first < count; first += kTile) {
    float result[kTile];
    const u64 length = std::min(kTile, count - first);
    BestKernels().widen(leaf.dtype, leaf.output + 2 * first, length, result);
    for (u64 i = 0; i < length; ++i) {
      const float kept = leaf.residual[first + i] + (wide[first + i] - result[i]) * share;
      leaf.residual[first + i] = std::isfinite(kept) ? kept : 0;
    }
  }
}

}  // namespace

void Workspace::Open(const Call& call, int members) {
  u64 bytes = 0;
  for (const Leaf& leaf : call.leaves) {
    bytes += ScratchBytes(call, leaf, members) + WidePartialBytes(call, leaf, members);
  }
  std::byte* scratch = scratch_.Fit(bytes);

  wide_partials_.clear();
  for (const Leaf& leaf : call.leaves) {
    wide_partials_.push_back(scratch);
    scratch += WidePartialBytes(call, leaf, members);
  }
  if (scratch == scratch_.data()) wide_partials_.clear();

  for (CallBuilder* builder : {&call_builder_, &work_builder_}) {
    builder->Start(call.kind, call.op, call.tag, call.place);
    builder->Route(call.sources);
  }
  PrepareResiduals(call);
  for (Leaf leaf : call.leaves) {
    if (const u64 own_bytes = ScratchBytes(call, leaf, members); own_bytes > 0) {
      leaf.output = std::exchange(scratch, scratch + own_bytes);
    }
    const bool widens = Widens(call, leaf);
    auto* const wide = reinterpret_cast<float*>(leaf.output);
    if (leaf.feedback.carried != nullptr) {
      AddCarried(call, leaf, wide);
      leaf.input = leaf.output;
      leaf.feedback = {.scale = leaf.feedback.scale};
    } else {
      // A member has a residual only in the parts that it encodes.
      if (leaf.residual) std::fill_n(leaf.residual, leaf.bytes / SizeOf(leaf.dtype), 0.0f);
      const u64 count = leaf.bytes / 2 * (call.kind == Kind::kReduceScatter ? members : 1);
      if (widens) BestKernels().widen(leaf.dtype, leaf.input, count, wide);
    }
    if (widens) {
      leaf.dtype = DType::kF32;
      leaf.input = leaf.output;
      leaf.bytes *= 2;
    }
    call_builder_.Add(leaf);
    leaf.input = leaf.output;
    work_builder_.Add(leaf);
  }
  call_ = &call_builder_.Finish();
  work_ = &work_builder_.Finish();
}

void Workspace::Close(const Call& call, int members, int self) {
  for (size_t i = 0; i < call.leaves.size(); ++i) {
    const Leaf &leaf = call.leaves[i], &done = work_->leaves[i];
    if (ScratchBytes(call, leaf, members) == 0) continue;
    const std::byte* result =
        done.output + (call.kind == Kind::kReduceScatter ? self : 0) * done.bytes;
    if (!Widens(call, leaf)) {
      std::memcpy(leaf.output, result, leaf.bytes);
      continue;
    }
    const auto* wide = reinterpret_cast<const float*>(result);
    NarrowToOutput(leaf, wide);
    if (leaf.residual)
      KeepWhatTheCastDropped(leaf, wide, call.op == Op::kMean ? 1 : 1.0f / members);
  }
  for (const Leaf& leaf : call.leaves) {
    if (leaf.feedback.overflowed != nullptr) ReportOverflow(leaf);
  }
  if (scratch_.bytes() > kMaxKeptScratch) scratch_ = {};
}

}  // namespace jaxcoll
