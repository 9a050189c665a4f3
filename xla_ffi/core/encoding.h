// How one leaf travels when it is compressed: its format, and how it is cut into blocks.
#pragma once

#include "core/portable.h"

namespace jaxcoll {

// Blocks hold a power of two of values, within these bounds.
inline constexpr u32 kSmallestBlock = 32;
inline constexpr u32 kLargestBlock = 4096;

JAXCOLL_INLINE constexpr bool IsBlockSize(u64 values) {
  return values >= kSmallestBlock && values <= kLargestBlock && (values & (values - 1)) == 0;
}

// In a group of up to this many, a compressed allreduce is one-shot: every member adds up all the
// encoded inputs. That sends the same bytes as two shots, and saves the second quantisation.
inline constexpr u32 kMaxOneShotMembers = 2;

// Consecutive values of one row.
struct RowSpan {
  u64 in_leaf;  // The index of the first.
  u64 in_row;
  u64 count;
};

struct Encoding {
  u8 format = 0;        // A kNumber of codec/formats.h, or 0 for a leaf that travels exactly.
  u8 code_bits = 0;     // The format's kBits.
  u8 header_bytes = 0;  // 2 if the format is scaled.
  bool stochastic = false;
  u32 seed = 0;
  u32 block = 0;
  float float16_limit = 0;  // The format's limit for codec::SaturateFloat16.
  // Blocks start afresh after this many values. It is the whole leaf, except under vmap, where
  // each element of the batch is encoded as it would be alone.
  u64 row = 0;

  JAXCOLL_INLINE u64 BlocksIn(u64 count) const { return (count + block - 1) / block; }

  // Of the codes of `count` values, rounded up so that a header can follow.
  JAXCOLL_INLINE u64 CodeBytes(u64 count) const { return (count * code_bits + 15) / 16 * 2; }

  // Of `count` values from the start of a block: their codes, then their blocks' headers.
  JAXCOLL_INLINE u64 WireBytes(u64 count) const {
    return CodeBytes(count) + BlocksIn(count) * header_bytes;
  }

  // The values of `blocks` blocks from the leaf's block number `first`, up to the end of that row.
  JAXCOLL_INLINE RowSpan Locate(u64 first, u64 blocks = 1) const {
    const u64 in_row = first % BlocksIn(row) * block;
    const u64 count = blocks * block < row - in_row ? blocks * block : row - in_row;
    return {first / BlocksIn(row) * row + in_row, in_row, count};
  }
};

// Error feedback, for a leaf of an allreduce that has a residual. The call then sends
// `input + carried * scale`, and writes what it dropped from that, divided by the scale.
struct Feedback {
  const float* carried = nullptr;  // The last step's residual. It may be where the new one goes.
  float* backup = nullptr;         // If set, gets a copy of `carried`.
  // One of each serves all the leaves of a call. Without a scale there is no feedback.
  const float* scale = nullptr;
  float* overflowed = nullptr;  // Becomes 0 if all their outputs are finite, and otherwise 1.
};

}  // namespace jaxcoll
