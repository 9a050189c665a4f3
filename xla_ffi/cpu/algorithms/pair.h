// Collectives between exactly two members, over a transport that SendsBack.
#pragma once

#include "cpu/algorithms/steps.h"

namespace jaxcoll {

// Whether the call is exact, and one in which both members send.
bool SuitsPair(const Call& call);

Status RunPair(Steps& steps, const Call& call);

}  // namespace jaxcoll
