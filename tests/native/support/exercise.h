// One member's side of a call, with inputs from which any member can work out the right result.
#pragma once

#include <gtest/gtest.h>

#include <vector>

#include "core/call_builder.h"

namespace jaxcoll {

struct LeafSpec {
  DType dtype;
  i64 count;  // Of the elements in a block or, for a ragged kind, in a row.
};

struct CallSpec {
  Kind kind;
  std::vector<LeafSpec> leaves;
  Op op = Op::kSum;
  u64 seed = 0;  // Also decides the root, the permutation, a scan's direction and the lengths.
  bool in_place = false;  // Of every leaf but the third. The call can then run only once.
};

inline constexpr Op kOps[] = {Op::kSum,  Op::kMean, Op::kMin, Op::kMax,
                              Op::kProd, Op::kAnd,  Op::kOr,  Op::kXor};

// Whether Python ever hands an engine this pair.
bool IsValid(DType dtype, Op op);

// A leaf of each valid dtype, with lengths that are odd, one and zero.
std::vector<LeafSpec> MixedLeaves(Op op);

// The inputs are small whole numbers, so float32 combines them exactly in any order. Their sums do
// not fit bfloat16, so rounding on the way shows.
class Exercise {
 public:
  Exercise(CallSpec spec, int self, int members);
  Exercise(const Exercise&) = delete;

  const Call& call() const { return *call_; }
  std::vector<std::byte>& input(int leaf) { return inputs_[leaf]; }
  const std::vector<std::vector<std::byte>>& outputs() const { return outputs_; }

  testing::AssertionResult OutputsAreRight() const;

 private:
  const CallSpec spec_;
  const int self_, members_;
  std::vector<std::vector<std::byte>> inputs_, outputs_;
  std::vector<i32> lengths_;
  CallBuilder builder_;
  Call* call_;
};

}  // namespace jaxcoll
