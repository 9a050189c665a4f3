// Inclusive scans. A member's source is the one before it, and a gradient runs them backwards.
// Both algorithms combine in the scan's order, so they give the same bits.
#include "cpu/algorithms/algorithms.h"
#include "cpu/algorithms/relay.h"

namespace jaxcoll {
namespace {

int Direction(const Call& call) { return call.sources[0] == kNoSource ? 1 : -1; }

}  // namespace

// One step, in which everyone sends its bucket to all that come after it.
Status DirectScan(Steps& steps, const Call& call) {
  const int self = steps.rank(), direction = Direction(call);
  const auto comes_later = [&](int peer) { return (peer - self) * direction > 0; };
  const int first = direction > 0 ? 0 : steps.size() - 1;
  return Pipeline(
      Chunks(call.bytes, steps.shared_capacity()),
      [&](Range chunk) { return steps.SendInput(call, chunk, comes_later); },
      [&](Range chunk) {
        JAXCOLL_TRY(steps.ReceiveEmpty(chunk, comes_later));
        return steps.Combine(call, 0, chunk, {first, self}, /*keep=*/true, nullptr);
      });
}

// Each member combines its chunk with the result of the one before, and passes that on. The bucket
// crosses each link of the chain once, and all links work at the same time.
Status ChainScan(Steps& steps, const Call& call) {
  const int self = steps.rank(), next = self + Direction(call);
  const int first = call.sources[self] == kNoSource ? self : call.sources[self];
  Transport& transport = steps.transport();
  // Compare signatures with everyone, which the chain alone would not.
  JAXCOLL_TRY(steps.SendInput(call, {0, 0}, [](int) { return false; }));
  JAXCOLL_TRY(steps.ReceiveEmpty({0, 0}, [](int) { return true; }));
  return Pipeline(
      Chunks(call.bytes, std::min(transport.capacity(), kRelayBytes)), [&](Range chunk) {
        std::byte* buffer = nullptr;
        if (next >= 0 && next < steps.size()) JAXCOLL_TRY(transport.Stage(&buffer));
        JAXCOLL_TRY(steps.Combine(call, 0, chunk, {first, self}, /*keep=*/true, buffer));
        if (buffer != nullptr) transport.Send(next, buffer, chunk.bytes());
        return Status();
      });
}

}  // namespace jaxcoll
