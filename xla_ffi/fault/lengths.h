// Checks the lengths of a ragged call, which are known only at run time.
#pragma once

#include "core/call.h"
#include "core/group.h"
#include "core/status.h"

namespace jaxcoll {

// Whether the lengths stay within every member's input and output. All members hold the same
// totals, so all come to the same answer.
Status CheckLengths(const Call& call, std::span<const Participant> members);

}  // namespace jaxcoll
