// The calls in which only the root holds the whole. Each begins with a message between every two
// members, empty if need be: without it, members that disagree about the root might never find out.
// A large group between hosts has a barrier in place of the empty ones: see net::SparseTransport.
#include "cpu/algorithms/algorithms.h"

namespace jaxcoll {
namespace {

// The first stage of a gather or a reduce.
Status SendToRoot(Steps& steps, const Call& call, Range chunk) {
  const int root = call.sources[0];
  return steps.SendInput(call, chunk, [&](int peer) { return peer == root; });
}

}  // namespace

// Every block travels once, straight to the root.
Status DirectGather(Steps& steps, const Call& call) {
  const int self = steps.rank(), root = call.sources[0];
  return Pipeline(
      Chunks(call.bytes, steps.shared_capacity()),
      [&](Range chunk) { return SendToRoot(steps, call, chunk); },
      [&](Range chunk) {
        if (self != root) return steps.ReceiveEmpty(chunk, [](int) { return true; });
        steps.CopyInputToOutput(call, 0, self, chunk);
        return steps.ForEachPeer(
            [&](int peer) { return steps.ReceiveOutput(call, peer, peer, chunk); });
      });
}

// Every block travels once, straight from the root.
Status DirectScatter(Steps& steps, const Call& call) {
  const int self = steps.rank(), root = call.sources[0];
  return Pipeline(
      Chunks(call.bytes, steps.slice_capacity()),
      [&](Range chunk) {
        if (self != root) return steps.SendInput(call, chunk, [](int) { return false; });
        return steps.ScatterInput(call, [&](int peer) { return std::pair(peer, chunk); });
      },
      [&](Range chunk) {
        JAXCOLL_TRY(steps.ReceiveEmpty(chunk, [&](int peer) { return peer != root; }));
        if (self != root) return steps.ReceiveOutput(call, root, 0, chunk);
        steps.CopyInputToOutput(call, self, 0, chunk);
        return Status();
      });
}

// One step, in which the root receives and combines everyone's bucket.
Status DirectReduce(Steps& steps, const Call& call) {
  return Pipeline(
      Chunks(call.bytes, steps.shared_capacity()),
      [&](Range chunk) { return SendToRoot(steps, call, chunk); },
      [&](Range chunk) {
        if (steps.rank() != call.sources[0]) {
          return steps.ReceiveEmpty(chunk, [](int) { return true; });
        }
        return steps.ReduceFromPeers(call, 0, chunk, /*share=*/false);
      });
}

// Each member combines one slice of each chunk, and hands it to the root. A member still sends the
// bucket once, and the root receives less than two, however many take part.
Status TwoShotReduce(Steps& steps, const Call& call) {
  const int members = steps.size(), self = steps.rank(), root = call.sources[0];
  const auto slice = [&](Range chunk, int member) { return Slice(chunk, member, members); };
  return Pipeline(
      Chunks(call.bytes, steps.slice_capacity() * members),
      [&](Range chunk) {
        return steps.ScatterInput(call, [&](int peer) { return std::pair(0, slice(chunk, peer)); });
      },
      [&](Range chunk) {
        const Range own = slice(chunk, self);
        if (self == root) return steps.ReduceFromPeers(call, 0, own, /*share=*/false);
        std::byte* buffer;
        JAXCOLL_TRY(steps.transport().Stage(&buffer));
        JAXCOLL_TRY(steps.Combine(call, 0, own, {0, members - 1}, /*keep=*/false, buffer));
        steps.transport().Send(root, buffer, own.bytes());
        return Status();
      },
      [&](Range chunk) {
        if (self != root) return Status();
        return steps.ForEachPeer(
            [&](int peer) { return steps.ReceiveOutput(call, peer, 0, slice(chunk, peer)); });
      });
}

}  // namespace jaxcoll
