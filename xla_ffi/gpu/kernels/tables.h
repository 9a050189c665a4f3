// The kernels' parameters. Each kernel takes a table whose rows are pieces of work, so that
// one launch serves any number of leaves. Rows are cut into tiles, and a thread block takes one
// tile at a time.
#pragma once

#include "core/dtype.h"
#include "core/encoding.h"

namespace jaxcoll::cuda {

using Address = u64;  // In the GPU's address space.

inline constexpr u32 kThreads = 256;  // In a block.
inline constexpr u32 kWarp = 32;
inline constexpr u32 kVectorBytes = 16;
inline constexpr u32 kTileBytes = 4 * kThreads * kVectorBytes;

JAXCOLL_INLINE constexpr u64 DivideUp(u64 value, u64 by) { return (value + by - 1) / by; }

// `repeats` runs of `bytes`, a stride apart. `from` may equal `to`, and 0 stands for zeros.
struct CopyRow {
  enum class Divide : u8 { kNo, kFloats, kDoubles };  // By the number of members.

  Address from, to;
  u64 bytes;
  u64 from_stride = 0, to_stride = 0;
  u32 repeats = 1;
  Divide divide = Divide::kNo;
  u64 first_tile = 0;

  JAXCOLL_INLINE u64 Tiles() const { return DivideUp(bytes, kTileBytes) * repeats; }
};

// Combines one run from each member. The runs start on a vector and are padded to a whole one.
struct ReduceRow {
  Address from, to;
  u64 bytes;
  u64 stride;  // It wraps around, to run backwards.
  DType dtype;
  bool scans = false;  // If so, each run is replaced by the result up to it, and `to` is unused.
  u64 first_tile = 0;

  JAXCOLL_INLINE u64 Tiles() const { return DivideUp(bytes, kTileBytes); }
};

// An output, and the byte that fills it if the call has failed.
struct PoisonRow {
  Address to;
  u64 bytes;
  u8 poison;
  u64 first_tile = 0;

  JAXCOLL_INLINE u64 Tiles() const { return DivideUp(bytes, kTileBytes); }
};

// A thread encodes this many values at once, which gives whole bytes in every format.
inline constexpr u32 kFragmentSize = 8;

// `repeats` runs of `count` values, each of which is widened for NCCL or narrowed back.
struct ConvertRow {
  static constexpr u32 kPerTile = 4 * kThreads * kFragmentSize;

  Address values, wide;
  u64 count;
  u64 values_stride = 0, wide_stride = 0;
  u32 repeats = 1;
  DType dtype;  // Of the values.
  bool narrows = false;
  u64 first_tile = 0;

  JAXCOLL_INLINE u64 Tiles() const { return DivideUp(count, kPerTile) * repeats; }
};

// Consecutive blocks of one compressed leaf. In a message they are the codes of all their
// fragments, from the start of a vector, and then their headers.
struct CodecRow {
  Encoding encoding;
  u64 blocks_per_row;  // Of the leaf.
  u64 first_block, blocks;
  u64 first_fragment = 0, code_bytes = 0;

  Address values = 0;                              // The start of the leaf.
  Address residual = 0;                            // Likewise, or 0.
  Address carried = 0, scale = 0, overflowed = 0;  // As in Feedback, or 0.
  Address message = 0;
  Address encoded_sum = 0;  // If set, a sum is encoded to here instead of being stored in the leaf.
  // Encoding and decoding are repeated with these strides. A sum takes its terms a stride apart.
  u64 values_stride = 0, message_stride = 0;
  u32 repeats = 1;
  DType dtype = DType::kF32;
  u64 first_tile = 0;

  // How many lanes of a warp share one block of values.
  JAXCOLL_INLINE u32 LanesPerBlock() const {
    return encoding.block < kWarp * kFragmentSize ? encoding.block / kFragmentSize : kWarp;
  }
  JAXCOLL_INLINE u32 BlocksPerTile() const {
    return kThreads / LanesPerBlock() * (encoding.block <= kWarp * kFragmentSize ? 4 : 1);
  }
  JAXCOLL_INLINE u64 Tiles() const { return DivideUp(blocks, BlocksPerTile()) * repeats; }

  JAXCOLL_INLINE u64 FragmentsBefore(u64 leaf_row, u64 block_in_row) const {
    return leaf_row * DivideUp(encoding.row, kFragmentSize) +
           block_in_row * (encoding.block / kFragmentSize);
  }
};

// In a call's scratch memory. The first kernel fills it in, NCCL sums `signatures` over the members
// along with the data, and the last kernel decides the outcome.
struct Check {
  enum Outcome : u32 { kUndecided, kSucceeded, kMismatched, kEngineFailed };

  u64 signatures;
  u32 outcome;
};

// What each of two ranks says of the messages between them in one call. A tag is 0 if unused.
struct Handshake {
  u64 signature;
  i32 send_tag, receive_tag;
};

// In place of a Check, for a send or a receive. NCCL swaps `own` for the peer's.
struct PairCheck {
  Check check;
  Handshake own, theirs;
  i32 ticket;  // The call's number, which is the same at both ends.
};

// The same for all kernels of one call.
struct Context {
  u32 members = 1;
  u32 self = 0;
  Op op = Op::kSum;
  u64 sequence = 0;
  u64 signature = 0;
  Address check = 0;
  // Each is a u64 in the host's memory, where the host reads it with no CUDA call.
  Address progress = 0;    // If set, gets `sequence`: as the call starts, or once it has succeeded.
  Address mismatched = 0;  // Gets `sequence` if the members' signatures differ.
  Address failed = 0;      // Not 0 after any fault.
  bool pairwise = false;   // Whether `check` is a PairCheck.
};

// A kernel's one parameter, of which every CUDA version allows 4 KiB.
template <typename Row>
struct Table {
  static constexpr u32 kMaxInline = 3072 / sizeof(Row);

  Context context;
  u64 count;
  u64 tiles;
  Address uploaded;  // Where the rows are, if there are too many for `rows`.
  Row rows[kMaxInline];
};

}  // namespace jaxcoll::cuda
