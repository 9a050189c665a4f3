// The algorithm for a call in a group of one level.
#include "cpu/algorithms/algorithms.h"
#include "cpu/algorithms/cost_model.h"

namespace jaxcoll {
namespace {

Algorithm Fastest(const Call& call, int members, AlgorithmFamily family) {
  // Between two members nothing beats one step, and small calls are too quick to ask the model.
  if (members == 1 || (members == 2 && family == AlgorithmFamily::kAuto)) {
    return call.kind == Kind::kAllreduce ? OneShotAllreduce : DirectAllgather;
  }
  const Layout flat = {.members = members, .on_a_host = 1, .in_a_rack = members};
  return ChooseScheme(call.kind, call.bytes, flat, family, kSharedMemory).algorithm;
}

// Whether one member combines everyone's bucket sooner than the members could share that work.
bool TakesOneStep(const Call& call, int members) {
  return members <= 2 || call.bytes * members <= 128 << 10;
}

}  // namespace

Algorithm ChooseAlgorithm(const Call& call, int members, AlgorithmFamily family) {
  if (call.wire_bytes > 0) return CompressedCollective;
  switch (call.kind) {
    case Kind::kAllreduce:
    case Kind::kAllgather:
      return Fastest(call, members, family);
    case Kind::kReduceScatter:
      return family == AlgorithmFamily::kRing && members > 1 ? RingReduceScatter
                                                             : DirectReduceScatter;
    case Kind::kAlltoall:
      return DirectAlltoall;
    case Kind::kBroadcast:
    case Kind::kPermute:
      return DirectRoute;
    case Kind::kAllgatherRagged:
    case Kind::kAlltoallRagged:
      return DirectRagged;
    case Kind::kReduce:
      return TakesOneStep(call, members) ? DirectReduce : TwoShotReduce;
    case Kind::kGather:
      return DirectGather;
    case Kind::kScatter:
      return DirectScatter;
    case Kind::kScan:
      return TakesOneStep(call, members) ? DirectScan : ChainScan;
  }
  __builtin_unreachable();
}

}  // namespace jaxcoll
