// What an allreduce with residuals does beside its algorithm.
#pragma once

#include "core/call.h"

namespace jaxcoll {

// Comes first in the call. It clears Feedback::overflowed.
void PrepareResiduals(const Call& call);

// Whether residuals should bypass the cache. Nothing reads them until the next step.
bool StreamsResiduals(const Call& call);

// For an algorithm that adds up inputs before it encodes them. Writes the leaf's input plus its
// carried residual to `sum`, and zeros to its residual.
void AddCarried(const Call& call, const Leaf& leaf, float* sum);

// Sets Feedback::overflowed if the leaf's output is not all finite.
void ReportOverflow(const Leaf& leaf);

}  // namespace jaxcoll
