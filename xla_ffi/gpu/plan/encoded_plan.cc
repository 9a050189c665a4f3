// Compressed leaves. As on the CPU, a value goes straight to the member that sums it, so it is
// quantised at most twice.
#include "gpu/plan/planner.h"

namespace jaxcoll::nccl {
namespace {

using cuda::CodecRow;

// Lays out the message that holds the blocks that start in `range` of the wire, and returns its
// length. Calls `visit(leaf, row)` for each leaf in it, with `row.message` as an offset.
template <typename Visit>
u64 LayOut(std::span<const Leaf> leaves, Range range, Visit visit) {
  u64 bytes = 0;
  auto leaf = std::ranges::partition_point(
      leaves, [&](const Leaf& each) { return WireEnd(each) <= range.begin; });
  for (; leaf != leaves.end() && leaf->wire_offset < range.end; ++leaf) {
    const u64 first = BlocksBefore(*leaf, range.begin), end = BlocksBefore(*leaf, range.end);
    const u64 per_row = leaf->encoding.BlocksIn(leaf->encoding.row);
    CodecRow row{leaf->encoding, per_row, first, end - first};
    row.first_fragment = row.FragmentsBefore(first / per_row, first % per_row);
    const u64 fragments = row.FragmentsBefore(end / per_row, end % per_row) - row.first_fragment;
    row.code_bytes = RoundUp(fragments * row.encoding.code_bits, sizeof(u16));
    row.residual = AddressOf(leaf->residual);
    row.carried = AddressOf(leaf->feedback.carried);
    row.scale = AddressOf(leaf->feedback.scale);
    row.overflowed = AddressOf(leaf->feedback.overflowed);
    row.message = bytes;
    row.dtype = leaf->dtype;
    visit(*leaf, row);
    bytes += RoundUp(row.code_bytes + row.blocks * row.encoding.header_bytes, cuda::kVectorBytes);
  }
  return bytes;
}

u64 MessageBytes(std::span<const Leaf> leaves, Range range) {
  return LayOut(leaves, range, [](const Leaf&, const CodecRow&) {});
}

CodecRow Between(CodecRow row, const std::byte* values, Address message) {
  row.values = AddressOf(values);
  row.message += message;
  return row;
}

}  // namespace

void Planner::PlanEncodedLeaves(std::span<const Leaf> leaves) {
  if (call_.wire_bytes == 0) return;
  const bool two_shot = call_.kind == Kind::kAllreduce && members_ > kMaxOneShotMembers;
  two_shot ? PlanEncodedAllreduce(leaves) : PlanEncodedBlocks(leaves);
}

void Planner::PlanEncodedAllreduce(std::span<const Leaf> leaves) {
  const auto share = [&](u32 member) { return Slice({0, call_.wire_bytes}, member, members_); };
  u64 bytes = 0;
  for (u32 member = 0; member < members_; ++member) {
    bytes = std::max(bytes, MessageBytes(leaves, share(member)));
  }
  // The allgather of the encoded sums reuses the memory of the messages.
  const Address messages = Allocate(bytes * members_), terms = Allocate(bytes * members_);
  for (u32 member = 0; member < members_; ++member) {
    const Address message = messages + member * bytes;
    LayOut(leaves, share(member), [&](const Leaf& leaf, const CodecRow& row) {
      round().encode.Add(Between(row, leaf.input, message));
      round().decode.Add(Between(row, leaf.output, message));
      if (member != self_) return;
      CodecRow sum = Between(row, nullptr, terms);
      sum.message_stride = bytes;
      sum.encoded_sum = message + row.message;
      round().sum.Add(sum);
    });
  }
  round().exchange.push_back({Kind::kAlltoall, messages, terms, bytes, Type::kUint8, bytes});
  round().gather.push_back({Kind::kAllgather, messages + self_ * bytes, messages, bytes});
}

// The other calls, in which each message is a whole block of every leaf.
void Planner::PlanEncodedBlocks(std::span<const Leaf> leaves) {
  const Range wire{0, call_.wire_bytes};
  const bool gathers = !Traits(call_.kind).block_per_member_in, sums = Traits(call_.kind).reduces;
  const u64 bytes = MessageBytes(leaves, wire);
  const Address received = Allocate(bytes * members_);
  const Address sent = gathers ? received + self_ * bytes : Allocate(bytes * members_);
  LayOut(leaves, wire, [&](const Leaf& leaf, CodecRow row) {
    row.values_stride = leaf.bytes;
    row.message_stride = bytes;
    row.repeats = blocks_in_;
    round().encode.Add(Between(row, leaf.input, sent));
    row.repeats = blocks_out_;
    (sums ? round().sum : round().decode).Add(Between(row, leaf.output, received));
  });
  round().exchange.push_back(
      {gathers ? Kind::kAllgather : Kind::kAlltoall, sent, received, bytes, Type::kUint8, bytes});
}

u64 Planner::WholeMessageBytes(const Call& call) {
  return MessageBytes(EncodedLeaves(call), {0, call.wire_bytes});
}

void Planner::PlanWholeMessage(const Call& call, Address message, bool encodes) {
  LayOut(call.leaves, {0, call.wire_bytes}, [&](const Leaf& leaf, const CodecRow& row) {
    (encodes ? round().encode : round().decode)
        .Add(Between(row, encodes ? leaf.input : leaf.output, message));
  });
}

}  // namespace jaxcoll::nccl
