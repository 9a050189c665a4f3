// Messages that carry only their call's signature.
#pragma once

#include "cpu/algorithms/steps.h"

namespace jaxcoll {

Status SendEmpty(Steps& steps, std::span<const int> peers);
Status ReceiveEmpty(Steps& steps, std::span<const int> peers);

// Hears from every member in log2(N) rounds. The first is the one that Relay::BeginHandshake asks
// for.
Status DisseminationBarrier(Steps& steps);

}  // namespace jaxcoll
