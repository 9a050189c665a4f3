// The CPU's inner loops for compressed leaves.
#pragma once

#include <cstddef>

#include "core/dtype.h"
#include "core/encoding.h"

namespace jaxcoll {

// The most values that a kernel takes at once, so that its passes stay in the first-level cache.
inline constexpr u64 kLongestRun = kLargestBlock;
// With runs this short, memory delivers the next one while this one is worked on.
inline constexpr u64 kUsualRun = 1024;

// Whole blocks from one row of a leaf. They take Encoding::WireBytes(count) on the wire, at an
// even address.
struct Run : RowSpan {
  const Encoding& encoding;
  DType dtype;  // Of the leaf: float32, float16 or bfloat16.
  Feedback feedback = {};
  bool streams = false;  // Whether the residual should bypass the cache.
};

// One encoded run from each member, to be added from first to last in float32.
struct Terms {
  const std::byte* const* messages;
  u64 offset;  // Of the run in each message.
  int count;
  bool mean;
  int addends = count;  // What a mean divides by: more than `count` if the terms are sums.
};

// `input`, `output` and `residual` point to the start of the leaf. `residual` may be null.
// With Run::feedback, `encode` adds the carried residual, and the others report an overflow.
struct CodecKernels {
  // Sets the residual to what the encoding dropped.
  void (*encode)(const Run&, u32 sender, const std::byte* input, std::byte* wire, float* residual);

  // Clears the residual wherever the output is not finite.
  void (*decode)(const Run&, const std::byte* wire, std::byte* output, float* residual);

  // For a sum that every member takes, adds to the residual one member's share of what the cast to
  // the leaf's dtype drops, and clears it wherever the output is not finite.
  void (*sum)(const Run&, const Terms&, std::byte* output, float* residual);

  // Adds to the residual what this encoding, and the cast to the leaf's dtype, drop from the sum.
  void (*sum_and_encode)(const Run&, const Terms&, std::byte* wire, float* residual);

  // Begins error feedback for a call that adds up inputs before it encodes them: `sum` becomes the
  // input plus the carried residual, and the residual zero.
  void (*add_carried)(const Run&, const std::byte* input, float* sum, float* residual);

  // Call it after runs that stream, before another thread may read their residuals.
  void (*finish_streaming)();
};

}  // namespace jaxcoll
