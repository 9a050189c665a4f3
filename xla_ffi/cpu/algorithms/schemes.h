// The ways to run each collective that has a choice, with what they cost in steps and bytes.
#pragma once

#include <functional>
#include <span>

#include "core/topology.h"
#include "cpu/algorithms/algorithms.h"

namespace jaxcoll {

// Sizes are multiples of a call's bucket, which is one block of each leaf.
struct Counts {
  double steps, messages;  // Along the longest chain of one chunk.
  double staged;           // What a member writes to staging buffers.
  double chunk;            // The bucket that makes one chunk, in staging buffers.
  bool pipelined;          // Whether a chunk can start before the one before has finished.
  bool duplex = true;      // Whether a link sends while it receives.
  double relays = 0;       // The hosts, one after another, that a chunk stops at on its way.
};

// How a scheme follows the hosts and racks. The last three pass on chunks of kRelayBytes.
enum class Routing { kFlat, kHierarchical, kRing, kChain, kBinaryTree };

struct Scheme {
  const char* name;
  Kind kind;
  AlgorithmFamily family;  // kAuto if only the cost model can choose it.
  Algorithm algorithm;     // What it comes to in a group of one level, or null for a spanning tree.
  Counts (*count)(Layout layout);
  // What the busiest `unit` consecutive members send to the others, or in a reduce get from them.
  // A partial of the bucket is `partial` times as long as the bucket.
  double (*outflow)(Layout layout, double unit, double partial);
  Routing routing = Routing::kFlat;
};

// Those of allreduce come first.
std::span<const Scheme> Schemes();

// Where the busiest unit has no closed form, the algorithm lists what each member sends, in their
// order.
using Flow = std::function<void(int from, int to, double partials, double results)>;
void TreeAllreduceFlows(int members, const Flow& flow);
void TreeAllgatherFlows(int members, const Flow& flow);
void DoublingFlows(int members, const Flow& flow);
void HalvingDoublingFlows(int members, const Flow& flow);

}  // namespace jaxcoll
