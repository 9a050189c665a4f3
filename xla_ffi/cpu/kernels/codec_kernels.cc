#include "cpu/kernels/codec_kernels.h"

#include "core/arithmetic.h"
#include "cpu/kernels/block_loops.h"
#include "cpu/kernels/streaming.h"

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

// The sum of the terms, times `factor`.
void AddTerms(const Run& run, const Terms& terms, float factor, float* sum) {
  const FormatLoops loops(run);
  for (int i = 0; i < terms.count; ++i) {
    const Store store = i == 0 ? Store() : Store{1.0f, i + 1 == terms.count ? factor : 1.0f};
    loops.decode(run, terms.messages[i] + terms.offset, store, sum);
  }
}

void Average(const float* sum, u64 count, int terms, float* mean) {
  const float share = 1.0f / static_cast<float>(terms);
  for (u64 i = 0; i < count; ++i) mean[i] = sum[i] * share;
}

JAXCOLL_INLINE float ZeroUnless(bool keep, float value) {
  return BitCast<float>(BitCast<u32>(value) & (0u - static_cast<u32>(keep)));
}

bool AllFinite(const float* values, u64 count) {
  i32 largest = 0;
  for (u64 i = 0; i < count; ++i) {
    const i32 magnitude = static_cast<i32>(codec::Magnitude(values[i]));
    largest = magnitude > largest ? magnitude : largest;
  }
  return static_cast<u32>(largest) < codec::kInfiniteMagnitude;
}

// What turns an error in the input's units into a residual.
float Unscale(const Run& run) { return run.feedback.scale ? 1.0f / *run.feedback.scale : 1.0f; }

// Writes `values * factor`. Without `streams`, `to` may be `values`.
void StoreScaled(const float* values, u64 count, float factor, bool streams, float* to) {
  constexpr u64 kPerLine = kLine / sizeof(float);
  u64 i = 0;
  for (; streams && StartsLine(to) && i + kPerLine <= count; i += kPerLine) {
    float line[kPerLine];
    for (u64 k = 0; k < kPerLine; ++k) line[k] = values[i + k] * factor;
    StreamLine(to + i, line);
  }
  for (; i < count; ++i) to[i] = values[i] * factor;
}

// `sum` may be the input.
void AddCarried(const Run& run, const float* input, float* sum) {
  const float* carried = run.feedback.carried + run.in_leaf;
  const float scale = *run.feedback.scale;
  const u64 count = run.count;
#pragma GCC ivdep
  for (u64 i = 0; i < count; ++i) sum[i] = input[i] + carried[i] * scale;
  if (run.feedback.backup == nullptr) return;
  StoreScaled(carried, count, 1.0f, run.streams, run.feedback.backup + run.in_leaf);
}

void BeginFeedback(const Run& run, const std::byte* input, float* sum, float* residual) {
  Tile tile;
  AddCarried(run, Load(run, input, tile), sum + run.in_leaf);
  __builtin_memset(residual + run.in_leaf, 0, run.count * sizeof(float));
}

void Encode(const Run& run, u32 sender, const std::byte* input, std::byte* wire, float* residual) {
  const FormatLoops loops(run);
  const float* const carried = run.feedback.carried;
  const u64 next = run.in_leaf + run.count;
  const Upcoming upcoming{reinterpret_cast<const float*>(input + next * SizeOf(run.dtype)),
                          carried ? carried + next : nullptr};
  Tile tile;
  const float* values = Load(run, input, tile);
  if (residual == nullptr) return loops.encode(run, sender, values, upcoming, wire);

  if (carried != nullptr) {
    AddCarried(run, values, tile.values);
  } else if (values != tile.values) {
    __builtin_memcpy(tile.values, values, run.count * sizeof(float));
  }
  loops.encode(run, sender, tile.values, upcoming, wire);
  loops.decode(run, wire, {-1.0f}, tile.values);
  // A residual that is updated in place has just been read, so it is in the cache.
  const bool streams = run.streams && residual != carried;
  StoreScaled(tile.values, run.count, Unscale(run), streams, residual + run.in_leaf);
}

// Clears the residual wherever the result is not finite, and reports that.
void CheckResult(const Run& run, const float* result, float* residual) {
  const u64 count = run.count;
  if (AllFinite(result, count)) return;
  for (u64 i = 0; i < count; ++i) residual[i] = ZeroUnless(codec::IsFinite(result[i]), residual[i]);
  if (run.feedback.overflowed != nullptr) *run.feedback.overflowed = 1.0f;
}

void Decode(const Run& run, const std::byte* wire, std::byte* output, float* residual) {
  Produce(run, output, [&](float* values) { FormatLoops(run).decode(run, wire, {}, values); });
  if (residual == nullptr) return;
  Tile tile;
  CheckResult(run, Load(run, output, tile), residual + run.in_leaf);
}

// Adds `share` of the error to the residual. `result` is `sum` as the leaf's dtype holds it.
void AddErrorToResidual(const Run& run, const Terms& terms, const float* __restrict sum,
                        const float* __restrict result, float share, float* __restrict residual) {
  const float copies = terms.mean ? static_cast<float>(terms.addends) : 1.0f;
  const float factor = share * Unscale(run);
  const u64 count = run.count;
  for (u64 i = 0; i < count; ++i) {
    const float dropped = residual[i] + (sum[i] - copies * result[i]) * factor;
    residual[i] = ZeroUnless(codec::IsFinite(dropped), dropped);
  }
}

void Sum(const Run& run, const Terms& terms, std::byte* output, float* residual) {
  // A float32 result drops nothing more, so the residual need not be read again.
  const bool rounds = residual != nullptr && run.dtype != DType::kF32;
  Tile sum, tile;
  Produce(run, output, [&](float* values) {
    if (terms.mean && terms.count > 1 && !rounds) {
      return AddTerms(run, terms, 1.0f / static_cast<float>(terms.addends), values);
    }
    AddTerms(run, terms, 1.0f, values);
    if (rounds) __builtin_memcpy(sum.values, values, run.count * sizeof(float));
    if (terms.mean) Average(values, run.count, terms.addends, values);
  });
  if (residual == nullptr) return;
  residual += run.in_leaf;
  const float* result = Load(run, output, tile);
  const float share = 1.0f / static_cast<float>(terms.count);
  if (rounds) AddErrorToResidual(run, terms, sum.values, result, share, residual);
  CheckResult(run, result, residual);
}

void SumAndEncode(const Run& run, const Terms& terms, std::byte* wire, float* residual) {
  const FormatLoops loops(run);
  const u64 count = run.count;
  Tile sum, result;
  AddTerms(run, terms, 1.0f, sum.values);
  if (terms.mean) Average(sum.values, count, terms.addends, result.values);
  const Upcoming upcoming{residual ? residual + run.in_leaf : sum.values};
  loops.encode(run, static_cast<u32>(terms.addends), terms.mean ? result.values : sum.values,
               upcoming, wire);
  if (residual == nullptr) return;

  loops.decode(run, wire, {}, result.values);
  if (run.dtype != DType::kF32) {
    alignas(64) u16 halves[kLongestRun];
    Narrow(run, result.values, halves);
    Widen(run, halves, result.values);
  }
  AddErrorToResidual(run, terms, sum.values, result.values, 1.0f, residual + run.in_leaf);
}

}  // namespace

extern const CodecKernels kCodecKernels = {Encode,       Decode,        Sum,
                                           SumAndEncode, BeginFeedback, FinishStreaming};

}  // namespace jaxcoll::JAXCOLL_ISA
