// Calls in which a leaf's output is the memory of its input.
#pragma once

#include <cstring>
#include <vector>

#include "core/aligned_buffer.h"

namespace jaxcoll {

// Only the leaves of an exact allreduce, alltoall, broadcast or ppermute can be. Those algorithms
// allow it if they stage what they send: they read a range of the input before they write it.
// An encoded leaf of an allreduce can be too, but it is always staged, so it does not count.
inline bool IsInPlace(const Leaf& leaf) {
  return leaf.input == leaf.output && leaf.bytes > 0 && leaf.encoding.format == 0;
}

inline bool HasLeafInPlace(const Call& call) { return std::ranges::any_of(call.leaves, IsInPlace); }

// The same call with copies of those inputs, for algorithms that do not allow it.
class SeparateInputs {
 public:
  SeparateInputs(const Call& call, int members)
      : call_(call), leaves_(call.leaves.begin(), call.leaves.end()) {
    for (Leaf& leaf : leaves_) {
      if (!IsInPlace(leaf)) continue;
      const u64 bytes = leaf.bytes * (Traits(call.kind).block_per_member_in ? members : 1);
      std::byte* copy = copies_.emplace_back().Fit(bytes);
      std::memcpy(copy, leaf.input, bytes);
      leaf.input = copy;
    }
    call_.leaves = leaves_;
  }

  const Call& call() const { return call_; }

 private:
  Call call_;
  std::vector<Leaf> leaves_;
  std::vector<AlignedBuffer> copies_;
};

}  // namespace jaxcoll
