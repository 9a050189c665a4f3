#include "cpu/kernels/codec_kernels.h"

#include "core/arithmetic.h"
#include "cpu/kernels/block_loops.h"

namespace jaxcoll::JAXCOLL_ISA {
namespace {

struct alignas(64) Tile {
  float values[kLongestRun];
};

struct FormatLoops {
  decltype(&EncodeRun<codec::Int8>) encode;
  decltype(&DecodeRun<codec::Int8>) decode;

  explicit FormatLoops(const Run& run) : encode(), decode() {
    codec::Formats::Visit(run.encoding.format, *this);
  }

  template <typename Format>
  void Visit() {
    encode = EncodeRun<Format>;
    decode = DecodeRun<Format>;
  }
};

template <typename Half>
void Widen(const u16* __restrict halves, u64 count, float* __restrict values) {
  for (u64 i = 0; i < count; ++i) values[i] = Half::Widen(halves[i]);
}

void Widen(const Run& run, const u16* halves, float* values) {
  (run.dtype == DType::kF16 ? Widen<Float16> : Widen<BFloat16>)(halves, run.count, values);
}

void Narrow(const Run& run, const float* __restrict values, u16* __restrict halves) {
  const u64 count = run.count;
  const float limit = run.encoding.float16_limit;
  if (run.dtype == DType::kF16) {
    for (u64 i = 0; i < count; ++i) {
      halves[i] = Float16::Narrow(codec::SaturateFloat16(values[i], limit));
    }
  } else {
    for (u64 i = 0; i < count; ++i) halves[i] = BFloat16::Narrow(values[i]);
  }
}

// The run's values as float32: in the leaf if it has that type, and otherwise in `tile`.
const float* Load(const Run& run, const std::byte* leaf, Tile& tile) {
  if (run.dtype == DType::kF32) return reinterpret_cast<const float*>(leaf) + run.in_leaf;
  Widen(run, reinterpret_cast<const u16*>(leaf) + run.in_leaf, tile.values);
  return tile.values;
}

// `compute` writes the run's values as float32, and they are stored in the leaf's dtype.
template <typename Compute>
void Produce(const Run& run, std::byte* leaf, Compute compute) {
  if (run.dtype == DType::kF32) return compute(reinterpret_cast<float*>(leaf) + run.in_leaf);
  Tile tile;
  compute(tile.values);
  Narrow(run, tile.values, reinterpret_cast<u16*>(leaf) + run.in_leaf);
}

void AddTerms(const Run& run, const Terms& terms, float* sum) {
  const FormatLoops loops(run);
  for (int i = 0; i < terms.count; ++i) {
    loops.decode(run, terms.messages[i] + terms.offset, i == 0 ? Store::kSet : Store::kAdd, sum);
  }
}

void Average(const float* sum, u64 count, int terms, float* mean) {
  const float share = 1.0f / static_cast<float>(terms);
  for (u64 i = 0; i < count; ++i) mean[i] = sum[i] * share;
}

JAXCOLL_INLINE float ZeroUnless(bool keep, float value) {
  return BitCast<float>(BitCast<u32>(value) & (0u - static_cast<u32>(keep)));
}

void Encode(const Run& run, u32 sender, const std::byte* input, std::byte* wire, float* residual) {
  const FormatLoops loops(run);
  Tile tile;
  const float* values = Load(run, input, tile);
  loops.encode(run, sender, values, wire);
  if (residual == nullptr) return;
  __builtin_memcpy(residual + run.in_leaf, values, run.count * sizeof(float));
  loops.decode(run, wire, Store::kSubtract, residual + run.in_leaf);
}

void Decode(const Run& run, const std::byte* wire, std::byte* output, float* residual) {
  Produce(run, output,
          [&](float* values) { FormatLoops(run).decode(run, wire, Store::kSet, values); });
  if (residual == nullptr) return;
  Tile tile;
  const float* result = Load(run, output, tile);
  const u64 count = run.count;
  u32 non_finite = 0;
  for (u64 i = 0; i < count; ++i) non_finite |= !codec::IsFinite(result[i]);
  if (!non_finite) return;
  residual += run.in_leaf;
  for (u64 i = 0; i < count; ++i) residual[i] = ZeroUnless(codec::IsFinite(result[i]), residual[i]);
}

// Adds `share` of the error to the residual. `result` is `sum` as the leaf's dtype holds it.
void AddErrorToResidual(const Run& run, const Terms& terms, const float* __restrict sum,
                        const float* __restrict result, float share, float* __restrict residual) {
  const float copies = terms.mean ? static_cast<float>(terms.addends) : 1.0f;
  const u64 count = run.count;
  for (u64 i = 0; i < count; ++i) {
    const float dropped = residual[i] + (sum[i] - copies * result[i]) * share;
    residual[i] = ZeroUnless(codec::IsFinite(dropped), dropped);
  }
}

void Sum(const Run& run, const Terms& terms, std::byte* output, float* residual) {
  Tile sum, result;
  Produce(run, output, [&](float* values) {
    AddTerms(run, terms, values);
    if (residual != nullptr) __builtin_memcpy(sum.values, values, run.count * sizeof(float));
    if (terms.mean) Average(values, run.count, terms.addends, values);
  });
  if (residual == nullptr) return;
  AddErrorToResidual(run, terms, sum.values, Load(run, output, result),
                     1.0f / static_cast<float>(terms.count), residual + run.in_leaf);
}

void SumAndEncode(const Run& run, const Terms& terms, std::byte* wire, float* residual) {
  const FormatLoops loops(run);
  const u64 count = run.count;
  Tile sum, result;
  AddTerms(run, terms, sum.values);
  if (terms.mean) Average(sum.values, count, terms.addends, result.values);
  loops.encode(run, static_cast<u32>(terms.addends), terms.mean ? result.values : sum.values, wire);
  if (residual == nullptr) return;

  loops.decode(run, wire, Store::kSet, result.values);
  if (run.dtype != DType::kF32) {
    alignas(64) u16 halves[kLongestRun];
    Narrow(run, result.values, halves);
    Widen(run, halves, result.values);
  }
  AddErrorToResidual(run, terms, sum.values, result.values, 1.0f, residual + run.in_leaf);
}

}  // namespace

extern const CodecKernels kCodecKernels = {Encode, Decode, Sum, SumAndEncode, nullptr};

}  // namespace jaxcoll::JAXCOLL_ISA
