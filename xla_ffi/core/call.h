// One collective call on one bucket of leaves, as every engine sees it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <string_view>

#include "core/dtype.h"
#include "core/encoding.h"

namespace jaxcoll {

// Compiled programs hold these numbers, so they never change.
enum class Kind : u8 {
  kAllreduce = 0,
  kAllgather = 1,
  kReduceScatter = 2,
  kAlltoall = 3,
  kBroadcast = 4,
  kPermute = 5,
  kAllgatherRagged = 6,
  kAlltoallRagged = 7,
  kReduce = 8,
  kGather = 9,
  kScatter = 10,
  kScan = 11,
};

// A leaf's input and output are each one block, or one block for each member.
struct KindTraits {
  const char* name;
  bool block_per_member_in;
  bool block_per_member_out;
  bool reduces;
  bool routed = false;  // By Call::sources.
  bool ragged = false;  // By Call::lengths. A leaf is then rows, not blocks.
  // On members other than the root, the output, or the input, is empty and its pointer null.
  bool only_root_out = false;
  bool only_root_in = false;
};

inline constexpr KindTraits kKindTraits[] = {
    {"allreduce", false, false, true},
    {"allgather", false, true, false},
    {"reduce_scatter", true, false, true},
    {"alltoall", true, true, false},
    {"broadcast", false, false, false, /*routed=*/true},
    {"ppermute", false, false, false, /*routed=*/true},
    {"allgather_ragged", false, false, false, false, /*ragged=*/true},
    {"alltoall_ragged", false, false, false, false, /*ragged=*/true},
    {"reduce", false, false, true, /*routed=*/true, false, /*only_root_out=*/true},
    {"gather", false, true, false, /*routed=*/true, false, /*only_root_out=*/true},
    {"scatter", true, false, false, /*routed=*/true, false, false, /*only_root_in=*/true},
    {"scan", false, false, true, /*routed=*/true},
};
inline constexpr u32 kKinds = std::size(kKindTraits);

constexpr const KindTraits& Traits(Kind kind) { return kKindTraits[static_cast<int>(kind)]; }

struct Leaf {
  DType dtype;
  std::span<const i64> shape;  // Of the input, or for a scatter of the output.
  const std::byte* input;      // Blocks lie one after another. It is `output`, or apart from it.
  std::byte* output;
  u64 bytes;   // Of one block.
  u64 offset;  // Of the block in the bucket.

  Encoding encoding = {};
  u64 wire_offset = 0;        // Of the encoded block, among the call's encoded leaves.
  float* residual = nullptr;  // If set, an allreduce writes there what it dropped.
  Feedback feedback = {};
};

inline constexpr i32 kNoSource = -1;

// The bucket is the leaves' blocks laid end to end. It need not exist in memory: algorithms read
// and write any range of it in place, through ForEachPiece.
struct Call {
  Kind kind;
  Op op;
  std::span<const Leaf> leaves;
  u64 bytes;  // Of the bucket.
  // Stands for what else the members must agree on: which of a tree's leaves these are.
  u64 tag = 0;
  std::string_view place;  // For errors: "on axis 'data'".

  // Tells apart the calls of one program, from 1. It is 0 where the programs may differ.
  u32 site = 0;

  // The user's line, "train.py:88", or nothing. It lasts as long as the process. Only its text is
  // signed, as part of a reduction's digest.
  std::string_view source = {};

  // The call as the user wrote it, and a hash of that. See jaxcoll/_src/core/user_call.py.
  std::string_view function = {};   // "gradient of allgather"
  std::string_view arguments = {};  // "{'loss': float32[]} sum"
  u64 digest = 0;

  u64 layout = 0;  // These two are as in Group.
  u32 mesh_size = 0;
  u32 generation = 0;  // Of the World that runs the call.

  // Of the encoded leaves, which come after the exact ones. It is 0 unless the call is compressed.
  u64 wire_bytes = 0;

  // If routed: for each member, the member whose input it gets, or kNoSource for zeros. In a
  // call with a root, each is the root. In a scan, each is the member before it.
  std::span<const i32> sources = {};

  // If ragged: everyone's lengths (see ragged.h), and the rows of each leaf.
  std::span<const i32> lengths = {};
  i64 input_rows = 0;
  i64 output_rows = 0;

  // On a GPU: XLA's stream, and device memory for the length of the call.
  void* stream = nullptr;
  std::span<std::byte> scratch = {};
};

// How many blocks a leaf's input and output have on the member `self`.
inline u64 BlocksIn(Kind kind, std::span<const i32> sources, int self, u64 members) {
  if (Traits(kind).only_root_in && sources[0] != self) return 0;
  return Traits(kind).block_per_member_in ? members : 1;
}
inline u64 BlocksOut(Kind kind, std::span<const i32> sources, int self, u64 members) {
  if (Traits(kind).only_root_out && sources[0] != self) return 0;
  return Traits(kind).block_per_member_out ? members : 1;
}

// Where an encoded leaf's block ends on the wire.
inline u64 WireEnd(const Leaf& leaf) {
  const u64 rows = leaf.bytes / SizeOf(leaf.dtype) / leaf.encoding.row;
  return leaf.wire_offset + rows * leaf.encoding.WireBytes(leaf.encoding.row);
}

// The number of the leaf's blocks that start before this place on the wire.
inline u64 BlocksBefore(const Leaf& leaf, u64 place) {
  const Encoding& encoding = leaf.encoding;
  const u64 bytes = std::clamp(place, leaf.wire_offset, WireEnd(leaf)) - leaf.wire_offset;
  const u64 row_bytes = encoding.WireBytes(encoding.row);
  const u64 block_bytes = encoding.WireBytes(encoding.block);
  return bytes / row_bytes * encoding.BlocksIn(encoding.row) +
         (bytes % row_bytes + block_bytes - 1) / block_bytes;
}

inline std::span<const Leaf> EncodedLeaves(const Call& call) {
  const auto is_exact = [](const Leaf& leaf) { return leaf.encoding.format == 0; };
  return {std::ranges::partition_point(call.leaves, is_exact), call.leaves.end()};
}

// The call without its encoded leaves.
inline Call ExactPart(Call call) {
  call.leaves = call.leaves.first(call.leaves.size() - EncodedLeaves(call).size());
  call.bytes = call.leaves.empty() ? 0 : call.leaves.back().offset + call.leaves.back().bytes;
  call.wire_bytes = 0;
  return call;
}

constexpr u64 RoundUp(u64 value, u64 multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

// A bucket can be cut at any multiple of this without splitting an element.
inline constexpr u64 kElementAlignment = 16;
inline constexpr u64 kCacheLine = 64;

// Where a block of `bytes` starts in a bucket that so far ends at `end`.
constexpr u64 PlaceLeaf(u64 end, u64 bytes) {
  return RoundUp(end, bytes >= 16 * kCacheLine ? kCacheLine : kElementAlignment);
}

// The part of one leaf that falls in a range of the bucket.
struct Piece {
  const Leaf& leaf;
  u64 in_leaf;   // Its offset in the leaf's block.
  u64 in_range;  // Its offset in the range.
  u64 bytes;
};

struct Range {
  u64 begin, end;
  constexpr u64 bytes() const { return end - begin; }
};

// One of `parts` nearly equal slices, cut at cache lines. The last ones may be empty.
constexpr Range Slice(Range range, u64 index, u64 parts) {
  const u64 bytes = RoundUp((range.bytes() + parts - 1) / parts, kCacheLine);
  return {std::min(range.begin + index * bytes, range.end),
          std::min(range.begin + (index + 1) * bytes, range.end)};
}

template <typename Visit>
void ForEachPiece(const Call& call, Range range, Visit visit) {
  auto leaf = std::ranges::partition_point(
      call.leaves, [&](const Leaf& each) { return each.offset + each.bytes <= range.begin; });
  for (; leaf != call.leaves.end() && leaf->offset < range.end; ++leaf) {
    const u64 begin = std::max(range.begin, leaf->offset);
    const u64 end = std::min(range.end, leaf->offset + leaf->bytes);
    if (begin < end) visit(Piece{*leaf, begin - leaf->offset, begin - range.begin, end - begin});
  }
}

}  // namespace jaxcoll
