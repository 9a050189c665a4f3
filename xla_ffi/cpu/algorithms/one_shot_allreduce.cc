#include "cpu/algorithms/algorithms.h"

namespace jaxcoll {

// Everyone reads everyone's whole input and combines it. One wait, but N - 1 times the bucket.
Status OneShotAllreduce(Steps& steps, const Call& call) {
  return Pipeline(
      Chunks(call.bytes, steps.shared_capacity()),
      [&](Range chunk) { return steps.ShareInput(call, chunk); },
      [&](Range chunk) { return steps.ReduceFromPeers(call, 0, chunk, /*share=*/false); });
}

}  // namespace jaxcoll
