#include "gpu/plan/schedule.h"

#include "gpu/plan/planner.h"

namespace jaxcoll::nccl {
namespace {

// All ones is a NaN in every floating-point type.
u8 PoisonFor(DType dtype) { return dtype == DType::kBool ? 0x01 : 0xff; }

}  // namespace

Planner::Planner(Schedule& schedule, const Call& call)
    : schedule_(schedule),
      call_(call),
      members_(schedule.members),
      self_(schedule.self),
      blocks_in_(BlocksIn(call.kind, call.sources, self_, members_)),
      blocks_out_(BlocksOut(call.kind, call.sources, self_, members_)),
      scratch_(RoundUp(AddressOf(call.scratch.data()), kScratchAlignment)) {}

Address Planner::Allocate(u64 bytes) {
  const Address address = scratch_ + allocated_;
  allocated_ += RoundUp(bytes, kScratchAlignment);
  peak_ = std::max(peak_, allocated_);
  return address;
}

u64 Planner::scratch_bytes() const { return peak_ + kScratchAlignment; }

void Round::Clear() {
  [](auto&... tables) { (tables.Clear(), ...); }(pack, widen, encode, reduce, sum, unpack, narrow,
                                                 decode);
  exchange.clear();
  gather.clear();
}

void Schedule::Plan(const Call& call) {
  rounds.resize(1);
  rounds[0].Clear();
  poison.Clear();

  Planner planner(*this, call);
  // A leaf has at most two rows in a table, and each cut between two members' shares adds one.
  // Kernels run one after another, so they can all use the same room.
  // In a ragged call, a leaf has a row for each member.
  const bool is_ragged = Traits(call.kind).ragged;
  const u64 table_bytes =
      ((is_ragged ? members : 2) * call.leaves.size() + members) * sizeof(cuda::CodecRow);
  table_buffer = planner.Allocate(std::min(table_bytes, cuda::UploadPool::kSlotBytes));
  if (members > 1) check = planner.Allocate(sizeof(cuda::Check));
  if (is_ragged) {
    planner.PlanRows();
  } else {
    planner.PlanNativeLeaves(ExactPart(call).leaves);
    planner.PlanEncodedLeaves(EncodedLeaves(call));
    planner.PlanOtherReductions(ExactPart(call).leaves);
  }
  scratch_bytes = planner.scratch_bytes();
  if (members > 1) {
    rounds[0].exchange.push_back({.kind = Kind::kAllreduce,
                                  .from = check,
                                  .to = check,
                                  .bytes = sizeof(cuda::Check::signatures),
                                  .type = Type::kUint64,
                                  .always_sums = true});
  }

  const u64 blocks = BlocksOut(call.kind, call.sources, self, members);
  float* overflowed = nullptr;
  for (const Leaf& leaf : call.leaves) {
    const u64 bytes =
        call.lengths.empty() ? leaf.bytes * blocks : call.output_rows * RowBytes(leaf);
    poison.Add({AddressOf(leaf.output), bytes, PoisonFor(leaf.dtype)});
    if (leaf.residual == nullptr) continue;
    // A NaN must never enter the state of error feedback.
    poison.Add({AddressOf(leaf.residual), leaf.bytes / SizeOf(leaf.dtype) * sizeof(float), 0});
    if (leaf.feedback.overflowed != nullptr) overflowed = leaf.feedback.overflowed;
  }
  // That is not 0, so the step keeps its old residuals.
  if (overflowed) poison.Add({AddressOf(overflowed), sizeof(float), PoisonFor(DType::kF32)});
}

u64 ScratchBytes(const Call& call, u32 members, u32 self) {
  u64 bytes = 0;
  for (const auto& [spans_hosts, one_on_each] :
       {std::pair(false, false), {true, false}, {true, true}}) {
    Schedule schedule{.members = members,
                      .self = self,
                      .spans_hosts = spans_hosts && members > 1,
                      .one_on_each_host = one_on_each};
    schedule.Plan(call);
    bytes = std::max(bytes, schedule.scratch_bytes);
  }
  return bytes;
}

}  // namespace jaxcoll::nccl
