// Fills in a Schedule. Each of the three ways in which a leaf can travel has a file of its own.
#pragma once

#include <optional>

#include "core/ragged.h"
#include "gpu/plan/schedule.h"

namespace jaxcoll::nccl {

// The type in which NCCL reduces this dtype as we promise to, if there is one.
std::optional<Type> NativeType(DType dtype, Op op);

class Planner {
 public:
  Planner(Schedule& schedule, const Call& call);

  void PlanNativeLeaves(std::span<const Leaf> leaves);   // In native_plan.cc.
  void PlanEncodedLeaves(std::span<const Leaf> leaves);  // In encoded_plan.cc.
  // In reduction_plan.cc. It comes last, because its rounds reuse what it allocates.
  void PlanOtherReductions(std::span<const Leaf> leaves);
  void PlanRows();  // In ragged_plan.cc. For a ragged call, in place of those three.

  Address Allocate(u64 bytes);
  u64 scratch_bytes() const;

 private:
  // Pieces of leaves that travel as one buffer. A piece is the same range of each of its blocks.
  struct FusionBuffer {
    std::vector<Piece> pieces;
    u64 bytes = 0;  // Of one block.

    void Add(const Leaf& leaf, u64 in_leaf, u64 length);
  };

  static Address InputOf(const Piece& piece) { return AddressOf(piece.leaf.input) + piece.in_leaf; }
  static Address OutputOf(const Piece& piece) {
    return AddressOf(piece.leaf.output) + piece.in_leaf;
  }

  Round& round() { return schedule_.rounds.back(); }
  bool IsNative(const Leaf& leaf) const;

  // In these, `bytes` is the length of a block as it travels.
  bool TravelsInPlace(const FusionBuffer& buffer, u64 bytes) const;
  Address Pack(const FusionBuffer& buffer, u64 bytes, std::optional<Address> to = std::nullopt);
  void Unpack(const FusionBuffer& buffer, Address from, u64 bytes, cuda::CopyRow::Divide divide);
  void PlanNative(const FusionBuffer& buffer, Type type);

  void PlanRound(const FusionBuffer& all);
  void PlanWidened(const FusionBuffer& buffer, Type type);
  void PlanNarrowedShares(const FusionBuffer& buffer, Type type);
  void PlanOneShot(const FusionBuffer& buffer);
  void PlanTwoShot(const FusionBuffer& buffer);
  void PlanScan(const FusionBuffer& buffer);
  void PlanDirectReduceScatter(const FusionBuffer& buffer);
  // Gives this member everyone's terms for its `share` of the buffer. Returns where they are.
  Address ExchangeShares(Address from, u64 share);
  void ReduceShare(const FusionBuffer& buffer, cuda::ReduceRow whole);
  void ReduceToOutputs(const FusionBuffer& buffer, Address terms, u64 stride);

  void PlanEncodedAllreduce(std::span<const Leaf> leaves);
  void PlanEncodedBlocks(std::span<const Leaf> leaves);

  // Of the one message that holds a whole call of encoded leaves.
  static u64 WholeMessageBytes(const Call& call);
  void PlanWholeMessage(const Call& call, Address message, bool encodes);

  void PlanExactRows(std::span<const PeerRows> rows);
  void PlanEncodedRows(std::span<const PeerRows> rows);
  void PlanPeerTransfer(u32 peer, Address from, Address to, u64 bytes);

  Schedule& schedule_;
  const Call& call_;
  const u32 members_, self_;
  const u32 blocks_in_, blocks_out_;
  const Address scratch_;
  u64 allocated_ = 0, peak_ = 0;
};

}  // namespace jaxcoll::nccl
