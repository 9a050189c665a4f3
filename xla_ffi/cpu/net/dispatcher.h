// Runs the calls of a group that spans hosts, each by the algorithm that suits it.
#pragma once

#include "cpu/algorithms/cost_model.h"
#include "cpu/algorithms/hierarchy.h"
#include "cpu/net/overlays.h"
#include "cpu/net/workspace.h"

namespace jaxcoll::net {

// Each holds the whole group. The first three share the network's links, and have one capacity.
struct Transports {
  Transport &outermost, &within_rack, &within_host_by_network;
  Transport& within_host;
};

class Dispatcher {
 public:
  Dispatcher(Topology topology, Transports transports, Workspace& workspace, bool has_long_paths,
             AlgorithmFamily family);
  Dispatcher(const Dispatcher&) = delete;

  Status Run(const Call& call);
  Status Run(const Call& call, const Scheme& scheme);  // One of the call's kind, which is exact.

 private:
  Status RunFlat(const Call& call, Algorithm algorithm, Steps& steps);
  Status RunPairwise(const Call& call);
  Status RunHierarchically(const Call& call);
  Status RunRing(const Call& call);

  const Topology topology_;
  const Layout layout_;
  const Topology::Unit& own_members_;  // Those of this host.
  const bool has_long_paths_;
  const Speeds speeds_;
  Workspace& workspace_;
  SparseTransport network_;
  SplitTransport to_near_, to_far_;
  Steps steps_;                         // For algorithms that know no levels.
  Steps other_hosts_, own_host_;        // The two halves of a call that IsPairwise.
  Steps near_, far_;                    // For rings and trees that follow the hosts.
  std::vector<int> ring_;               // The members, by rack and host.
  std::optional<Hierarchy> hierarchy_;  // Unless the hosts are the only level.
};

}  // namespace jaxcoll::net
