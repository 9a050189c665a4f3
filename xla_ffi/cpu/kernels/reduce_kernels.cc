// Written for the compiler to vectorise. Use no template or inline function of the standard library
// here: the linker would keep one instruction set's copy for all.
#include <type_traits>

#include "core/arithmetic.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/streaming.h"
#include "cpu/kernels/tiles.h"

namespace jaxcoll::JAXCOLL_ISA {
namespace {

// A tile's running totals stay in registers while every source passes over them.
constexpr u64 kTileBytes = 256;

template <typename Stored, u64 kLength>
JAXCOLL_INLINE void Store(std::byte* to, u64 first, const Stored (&results)[kLength], bool stream) {
  Stored* output = reinterpret_cast<Stored*>(to) + first;
  if (sizeof(results) >= kLine && stream) {
    for (u64 i = 0; i < kLength; i += kLine / sizeof(Stored)) StreamLine(output + i, results + i);
  } else {
    for (u64 i = 0; i < kLength; ++i) output[i] = results[i];
  }
}

template <typename Element>
constexpr bool kIsHalf = !std::is_same_v<typename Element::Stored, typename Element::Wide>;

template <typename Element, u64 kLength>
JAXCOLL_INLINE void LoadTile(const Reduction& reduction, int source, u64 first,
                             typename Element::Wide (&to)[kLength]) {
  const std::byte* from = reduction.sources[source];
  if constexpr (kIsHalf<Element>) {
    if (reduction.wide_sources != nullptr && reduction.wide_sources[source]) {
      return WidenTile<Plain<float>>(reinterpret_cast<const float*>(from) + first, to);
    }
  }
  WidenTile<Element>(reinterpret_cast<const typename Element::Stored*>(from) + first, to);
}

template <typename Element, typename Combine, u64 kLength>
JAXCOLL_INLINE void ReduceTile(const Reduction& reduction, u64 first) {
  using Stored = typename Element::Stored;
  using Wide = typename Element::Wide;

  Wide totals[kLength];
  LoadTile<Element>(reduction, 0, first, totals);
  for (int s = 1; s < reduction.count; ++s) {
    Wide terms[kLength];
    LoadTile<Element>(reduction, s, first, terms);
    for (u64 i = 0; i < kLength; ++i) totals[i] = Combine::Apply(totals[i], terms[i]);
  }
  if constexpr (std::is_floating_point_v<Wide> && std::is_same_v<Combine, Add>) {
    if (reduction.op == Op::kMean) {
      const Wide divisor = reduction.addends;
      for (u64 i = 0; i < kLength; ++i) totals[i] /= divisor;
    }
  }

  if constexpr (kIsHalf<Element>) {
    if (reduction.wide_output) return Store(reduction.output, first, totals, /*stream=*/false);
  }
  Stored results[kLength];
  NarrowTile<Element>(totals, results);
  Store(reduction.output, first, results, reduction.stream_output);
  if (reduction.copy != nullptr) Store(reduction.copy, first, results, reduction.stream_copy);
}

template <typename Element, typename Combine>
__attribute__((noinline)) void ReduceAll(const Reduction reduction) {
  constexpr u64 kTile = kTileBytes / sizeof(typename Element::Wide);
  constexpr u64 kSize = sizeof(typename Element::Stored);
  const u64 length = reduction.bytes / kSize;
  u64 done = 0;
  for (; done + kTile <= length; done += kTile) {
    for (int s = 0; reduction.prefetch_sources && s < reduction.count; ++s) {
      const std::byte* source = reduction.sources[s];
      if (source != reduction.refill) PrefetchAhead(source + done * kSize, kTile * kSize);
    }
    ReduceTile<Element, Combine, kTile>(reduction, done);
    if (reduction.refill == nullptr) continue;
    if (reduction.prefetch_refill) {
      PrefetchAhead(reduction.refill_from + done * kSize, kTile * kSize);
    }
    CopyVectors<kTile * kSize>(reduction.refill + done * kSize,
                               reduction.refill_from + done * kSize);
  }
  const u64 rest = done * kSize;
  for (; done < length; ++done) ReduceTile<Element, Combine, 1>(reduction, done);
  if (reduction.refill == nullptr) return;
  __builtin_memcpy(reduction.refill + rest, reduction.refill_from + rest, reduction.bytes - rest);
}

struct Reducer {
  const Reduction& reduction;

  template <typename Element, typename Combine>
  JAXCOLL_INLINE void Visit() {
    ReduceAll<Element, Combine>(reduction);
  }
};

}  // namespace

void Reduce(const Reduction& request) {
  Reduction reduction = request;
  reduction.stream_output &= reduction.bytes >= kMinStreamedBytes && StartsLine(reduction.output);
  reduction.stream_copy &= reduction.bytes >= kMinStreamedBytes && StartsLine(reduction.copy);
  Reducer reducer{reduction};
  VisitReduction(reduction.dtype, reduction.op, reducer);
  if (reduction.stream_output || reduction.stream_copy) FinishStreaming();
}

}  // namespace jaxcoll::JAXCOLL_ISA
