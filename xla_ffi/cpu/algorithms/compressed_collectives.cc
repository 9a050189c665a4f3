// Every value goes straight to the member that needs it, so it is quantised once on each way,
// however many take part. A ring or a tree would quantise it again at every hop.
#include "cpu/algorithms/algorithms.h"
#include "cpu/algorithms/compressed_steps.h"
#include "cpu/algorithms/residuals.h"

namespace jaxcoll {
namespace {

Status Allreduce(Steps& steps, const Call& call) {
  CompressedSteps wire(steps, call);
  Transport& transport = steps.transport();
  JAXCOLL_TRY(wire.CheckRoom(transport.capacity()));
  PrepareResiduals(call);
  if (static_cast<u32>(steps.size()) <= kMaxOneShotMembers) {
    return Pipeline(
        wire.Cut(transport.capacity()), [&](Range chunk) { return wire.Share(chunk); },
        [&](Range chunk) { return wire.SumToOutput(chunk); });
  }
  const auto slice = [&](Range chunk, int member) { return Slice(chunk, member, steps.size()); };
  return Pipeline(
      wire.Cut(transport.capacity()),
      [&](Range chunk) {
        return wire.Scatter([&](int member) { return std::pair(0, slice(chunk, member)); });
      },
      [&](Range chunk) {
        const Range own = slice(chunk, steps.rank());
        std::byte* message;
        JAXCOLL_TRY(transport.Stage(&message));
        JAXCOLL_TRY(wire.SumToMessage(own, message));
        JAXCOLL_TRY(steps.SendToPeers(message, wire.Bytes(own)));
        wire.Decode(0, own, message);
        return Status();
      },
      [&](Range chunk) {
        return steps.ForEachPeer(
            [&](int peer) { return wire.ReceiveAndDecode(peer, 0, slice(chunk, peer)); });
      });
}

Status Allgather(Steps& steps, const Call& call) {
  CompressedSteps wire(steps, call);
  JAXCOLL_TRY(wire.CheckRoom(steps.shared_capacity()));
  return Pipeline(
      wire.Cut(steps.shared_capacity()),
      [&](Range chunk) {
        JAXCOLL_TRY(wire.Share(chunk));
        wire.DecodeOwn(chunk);
        return Status();
      },
      [&](Range chunk) {
        return steps.ForEachPeer(
            [&](int peer) { return wire.ReceiveAndDecode(peer, peer, chunk); });
      });
}

Status ReduceScatter(Steps& steps, const Call& call) {
  CompressedSteps wire(steps, call);
  JAXCOLL_TRY(wire.CheckRoom(steps.slice_capacity()));
  return Pipeline(
      wire.Cut(steps.slice_capacity()),
      [&](Range chunk) {
        return wire.Scatter([&](int member) { return std::pair(member, chunk); });
      },
      [&](Range chunk) { return wire.SumToOutput(chunk); });
}

// A member's own block is encoded too, so that a value does not depend on where it goes.
Status Alltoall(Steps& steps, const Call& call) {
  CompressedSteps wire(steps, call);
  JAXCOLL_TRY(wire.CheckRoom(steps.slice_capacity()));
  return Pipeline(
      wire.Cut(steps.slice_capacity()),
      [&](Range chunk) {
        JAXCOLL_TRY(wire.Scatter([&](int member) { return std::pair(member, chunk); }));
        if (steps.includes_self()) wire.DecodeOwn(chunk);
        return Status();
      },
      [&](Range chunk) {
        return steps.ForEachPeer(
            [&](int peer) { return wire.ReceiveAndDecode(peer, peer, chunk); });
      });
}

}  // namespace

Status CompressedCollective(Steps& steps, const Call& call) {
  if (const Call exact = ExactPart(call); !exact.leaves.empty()) {
    JAXCOLL_TRY(ChooseAlgorithm(exact, steps.size(), steps.family())(steps, exact));
  }
  if (call.kind == Kind::kAllreduce) return Allreduce(steps, call);
  if (call.kind == Kind::kAlltoall) return Alltoall(steps, call);
  if (call.kind == Kind::kAlltoallRagged) return CompressedRagged(steps, call);
  return call.kind == Kind::kAllgather ? Allgather(steps, call) : ReduceScatter(steps, call);
}

}  // namespace jaxcoll
