// Large results cost more in page faults and cache misses than in arithmetic.
#pragma once

#include "core/call.h"

namespace jaxcoll {

// Whether the call's results would leave the cache before anyone reads them.
bool OutgrowsCache(const Call& call, int members);

// Whether its inputs are likely to come from memory. Prefetching others costs up to a tenth.
bool ReadsFromMemory(const Call& call, int members);

// XLA often hands over memory that has never been touched. Asks the kernel to back the large
// outputs with huge pages, which take one fault for every 512. Returns whether the largest is such
// fresh memory.
bool RequestHugePages(const Call& call, int members);
void RequestHugePages(std::span<std::byte> output);

}  // namespace jaxcoll
