#include "cpu/algorithms/algorithms.h"

namespace jaxcoll {

// Everyone sends their block straight to everyone.
Status DirectAllgather(Steps& steps, const Call& call) {
  return Pipeline(
      Chunks(call.bytes, steps.shared_capacity()),
      [&](Range chunk) {
        JAXCOLL_TRY(steps.ShareInput(call, chunk));
        steps.CopyInputToOutput(call, 0, steps.rank(), chunk);
        return Status();
      },
      [&](Range chunk) {
        return steps.ForEachPeer(
            [&](int peer) { return steps.ReceiveOutput(call, peer, peer, chunk); });
      });
}

}  // namespace jaxcoll
