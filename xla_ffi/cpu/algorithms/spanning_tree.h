// A broadcast, and a reduce, along a tree that enters each rack and each host once. Chunks follow
// one another, so all of its links work at the same time.
#pragma once

#include "core/topology.h"
#include "cpu/algorithms/steps.h"

namespace jaxcoll {

// A host, and a rack, passes a broadcast on to one other in a chain, and to two in a binary tree.
enum class TreeShape { kChain, kBinary };

// The hops between hosts from the root to the farthest one, if hosts and racks are equal.
int TreeDepth(TreeShape shape, Layout layout);

// Both receive from any member. The first sends within this host, and the second to the others.
struct NearAndFar {
  Steps &near, &far;
};

Status TreeBroadcast(NearAndFar steps, const Topology& topology, TreeShape shape, const Call& call);
Status TreeReduce(NearAndFar steps, const Topology& topology, TreeShape shape, const Call& call);

}  // namespace jaxcoll
