// The algorithms, each written once over Transport and Kernels.
#pragma once

#include "cpu/algorithms/steps.h"

namespace jaxcoll {

using Algorithm = Status (*)(Steps&, const Call&);

Status OneShotAllreduce(Steps& steps, const Call& call);
Status TwoShotAllreduce(Steps& steps, const Call& call);
Status DirectAllgather(Steps& steps, const Call& call);
Status DirectReduceScatter(Steps& steps, const Call& call);
Status DirectAlltoall(Steps& steps, const Call& call);
Status DirectRoute(Steps& steps, const Call& call);
Status DirectRagged(Steps& steps, const Call& call);  // After CheckLengths.
Status DirectReduce(Steps& steps, const Call& call);
Status TwoShotReduce(Steps& steps, const Call& call);
Status DirectGather(Steps& steps, const Call& call);
Status DirectScatter(Steps& steps, const Call& call);
Status DirectScan(Steps& steps, const Call& call);
Status ChainScan(Steps& steps, const Call& call);

// These relay values, and need at least two members.
Status RingAllreduce(Steps& steps, const Call& call);
Status RingAllgather(Steps& steps, const Call& call);
Status RingReduceScatter(Steps& steps, const Call& call);
Status TreeAllreduce(Steps& steps, const Call& call);
Status TreeAllgather(Steps& steps, const Call& call);
Status DoublingAllreduce(Steps& steps, const Call& call);
Status HalvingDoublingAllreduce(Steps& steps, const Call& call);
Status DoublingAllgather(Steps& steps, const Call& call);

// The ring passes through the members in `order`, or if that is empty in their own.
Status RingReduceScatterAlong(std::span<const int> order, Steps& steps, const Call& call);

// For a call with encoded leaves. It has ChooseAlgorithm's choice carry the exact ones.
Status CompressedCollective(Steps& steps, const Call& call);
Status CompressedRagged(Steps& steps, const Call& call);  // Only the encoded leaves.

// Whether such a call's algorithm sends each part straight to its receiver, and can be run for
// some of the members at a time.
constexpr bool IsPairwise(Kind kind) {
  return kind == Kind::kAlltoall || kind == Kind::kPermute || Traits(kind).ragged;
}

// The cheapest of the family, or a direct one if it has none for the call. Every member makes the
// same choice for the same call.
Algorithm ChooseAlgorithm(const Call& call, int members, AlgorithmFamily family);

}  // namespace jaxcoll
