// The lengths that Python hands a ragged call.
#pragma once

#include "core/ragged.h"

namespace jaxcoll {

// `rows(from, to)` is how many one member sends another. The totals take N * N steps, so with a
// `total` that bounds them all, that stands in their place.
template <typename Rows>
std::vector<i32> MakeLengths(Kind kind, int self, int members, Rows rows, i32 total = -1) {
  std::vector<i32> lengths(CountLengths(kind, members), std::max(total, 0));
  for (int member = 0; member < members; ++member) {
    if (kind == Kind::kAllgatherRagged) {
      lengths[member] = rows(member, 0);
      continue;
    }
    lengths[kSent * members + member] = rows(self, member);
    lengths[kReceived * members + member] = rows(member, self);
    for (int other = 0; total < 0 && other < members; ++other) {
      lengths[kTotalSent * members + member] += rows(member, other);
      lengths[kTotalReceived * members + member] += rows(other, member);
    }
  }
  return lengths;
}

}  // namespace jaxcoll
