// Each format's primitives over a run of float32 values, in loops that the compiler vectorises.
// Only for files that are compiled once for each instruction set.
#pragma once

#include <cstddef>
#include <type_traits>

#include "codec/formats.h"
#include "cpu/kernels/block_amax.h"
#include "cpu/kernels/codec_kernels.h"

namespace jaxcoll::JAXCOLL_ISA {

// Codes narrower than a byte are computed one to a byte, and packed in a pass of their own.
template <typename Format>
using Code = std::conditional_t<Format::kBits == 16, u16, u8>;

// As many unpacked codes as make one byte.
template <int kBits>
using CodeGroup = std::conditional_t<kBits == 1, u64, std::conditional_t<kBits == 2, u32, u16>>;

template <int kBits>
void Pack(const u8* __restrict codes, u64 bytes, u8* __restrict packed) {
  for (u64 i = 0; i < bytes; ++i) {
    CodeGroup<kBits> group;
    __builtin_memcpy(&group, codes + i * sizeof(group), sizeof(group));
    for (int joined = 1; joined * kBits < 8; joined *= 2) group |= group >> (joined * (8 - kBits));
    packed[i] = static_cast<u8>(group);
  }
}

// Where the next run's operands are, as if each had float32 values. A pass that works from the
// cache prefetches them.
struct Upcoming {
  const float* input;
  const float* carried = nullptr;

  JAXCOLL_INLINE void Prefetch(u64 begin, u64 end) const {
    for (u64 i = begin; i < end; i += 16) {
      __builtin_prefetch(input + i);
      if (carried != nullptr) __builtin_prefetch(carried + i);
    }
  }
};

// Calls `visit(number, begin, end)` for each block of the run.
template <typename Format, typename Visit>
JAXCOLL_INLINE void ForEachBlock(const Run& run, Visit visit) {
  const u64 count = run.count;
  const u64 block = Format::kScaled ? run.encoding.block : count;
  for (u64 number = 0, begin = 0; begin < count; ++number, begin += block) {
    visit(number, begin, begin + block < count ? begin + block : count);
  }
}

template <typename Format>
void WriteHeaders(const Run& run, const float* __restrict values, u16* __restrict headers) {
  alignas(64) i32 amaxes[kMaxBlocks];
  FindAmaxes(run, values, amaxes);
  if constexpr (Format::kUsesAbsSum) {
    ForEachBlock<Format>(run, [&](u64 number, u64 begin, u64 end) {
      const u32 amax = static_cast<u32>(amaxes[number]);
      u32 abs_sum = 0;
      for (u64 i = begin; i < end; ++i) abs_sum += Format::FixedPointAbs(values[i], amax);
      headers[number] = Format::Header({amax, abs_sum, static_cast<u32>(end - begin)});
    });
  } else {
    const u64 blocks = run.encoding.BlocksIn(run.count);
    for (u64 i = 0; i < blocks; ++i)
      headers[i] = Format::Header({static_cast<u32>(amaxes[i]), 0, 0});
  }
}

template <typename Format, bool kStochastic>
void WriteCodes(const Run& run, u32 key, const float* __restrict values, const u16* headers,
                Upcoming upcoming, Code<Format>* __restrict codes) {
  float inverse_steps[kMaxBlocks];
  const u64 blocks = Format::kScaled ? run.encoding.BlocksIn(run.count) : 0;
  for (u64 i = 0; i < blocks; ++i) inverse_steps[i] = 1.0f / Format::Step(headers[i]);
  ForEachBlock<Format>(run, [&](u64 number, u64 begin, u64 end) {
    const float inverse_step = Format::kScaled ? inverse_steps[number] : 1.0f;
    if (Format::kScaled) upcoming.Prefetch(begin, end);
    u32 index = static_cast<u32>(run.in_row + begin);
    for (u64 i = begin; i < end; ++i, ++index) {
      const u32 noise = codec::Noise(key, index, values[i]);
      codes[i] = static_cast<Code<Format>>(
          Format::template Encode<kStochastic>(values[i], inverse_step, noise));
    }
  });
}

template <typename Format>
void EncodeRun(const Run& run, u32 sender, const float* values, Upcoming upcoming,
               std::byte* wire) {
  const u64 code_bytes = run.encoding.CodeBytes(run.count);
  auto* headers = reinterpret_cast<u16*>(wire + code_bytes);
  if constexpr (Format::kScaled) WriteHeaders<Format>(run, values, headers);

  alignas(64) u8 unpacked[Format::kBits < 8 ? kLongestRun : 1];
  auto* codes = reinterpret_cast<Code<Format>*>(wire);
  if constexpr (Format::kBits < 8) codes = unpacked;
  const u32 key = codec::NoiseKey(run.encoding.seed, sender);
  if (Format::kSupportsStochastic && run.encoding.stochastic) {
    WriteCodes<Format, Format::kSupportsStochastic>(run, key, values, headers, upcoming, codes);
  } else {
    WriteCodes<Format, false>(run, key, values, headers, upcoming, codes);
  }
  for (u64 i = run.count; i < code_bytes * 8 / Format::kBits; ++i) codes[i] = 0;
  if constexpr (Format::kBits < 8) {
    Pack<Format::kBits>(unpacked, code_bytes, reinterpret_cast<u8*>(wire));
  }
}

// Calls `visit(i, code)` for the codes from `begin`, which starts a block, to `end`.
template <typename Format, typename Visit>
JAXCOLL_INLINE void ForEachCode(const std::byte* wire, u64 begin, u64 end, Visit visit) {
  const auto* codes = reinterpret_cast<const Code<Format>*>(wire);
  if constexpr (Format::kBits >= 8) {
#pragma GCC ivdep
    for (u64 i = begin; i < end; ++i) visit(i, codes[i]);
  } else {
    // Each lane shifts its own code out of one word, which is quicker than unpacking the bytes.
    constexpr u32 kBits = Format::kBits, kPerWord = 32 / kBits, kMask = (1u << kBits) - 1;
    u64 i = begin;
    for (; i + kSmallestBlock <= end; i += kSmallestBlock) {
#pragma GCC unroll 4
      for (u64 first = i; first < i + kSmallestBlock; first += kPerWord) {
        u32 word;
        __builtin_memcpy(&word, codes + first / kPerWord * sizeof(word), sizeof(word));
#pragma GCC unroll 1
        for (u32 k = 0; k < kPerWord; ++k) visit(first + k, word >> (k * kBits) & kMask);
      }
    }
    for (; i < end; ++i) visit(i, codes[i * kBits / 8] >> (i * kBits % 8) & kMask);
  }
}

// How decoded values are stored: in place of the values, or as `(value + sign * decoded) * factor`.
struct Store {
  float sign = 0.0f, factor = 1.0f;
};

template <typename Format>
void DecodeRun(const Run& run, const std::byte* wire, Store store, float* __restrict values) {
  const auto* headers = reinterpret_cast<const u16*>(wire + run.encoding.CodeBytes(run.count));
  ForEachBlock<Format>(run, [&](u64 number, u64 begin, u64 end) {
    const float step = Format::kScaled ? Format::Step(headers[number]) : 1.0f;
    if (store.sign == 0.0f) {
      return ForEachCode<Format>(wire, begin, end,
                                 [=](u64 i, u32 code) { values[i] = Format::Decode(code) * step; });
    }
    const float signed_step = step * store.sign, factor = store.factor;
    ForEachCode<Format>(wire, begin, end, [=](u64 i, u32 code) {
      values[i] = (values[i] + Format::Decode(code) * signed_step) * factor;
    });
  });
}

}  // namespace jaxcoll::JAXCOLL_ISA
