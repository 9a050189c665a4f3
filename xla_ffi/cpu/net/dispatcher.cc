#include "cpu/net/dispatcher.h"

#include "cpu/algorithms/empty_messages.h"
#include "cpu/algorithms/relay.h"
#include "cpu/algorithms/spanning_tree.h"

namespace jaxcoll::net {
namespace {

// Shared memory carries a part for every member of the group at once, and none shorter than this.
constexpr u64 kShortestSharedPart = 256;

SplitTransport SendingThrough(Transport& out, Transports all, const Topology::Unit& host) {
  return {out, all.within_host, all.outermost, host,
          std::min(kRelayBytes, all.outermost.capacity())};
}

}  // namespace

Dispatcher::Dispatcher(Topology topology, Transports transports, Workspace& workspace,
                       bool has_long_paths, AlgorithmFamily family)
    : topology_(std::move(topology)),
      layout_(Measure(topology_)),
      own_members_(topology_.UnitOf(kHosts, transports.outermost.rank())),
      has_long_paths_(has_long_paths),
      speeds_(has_long_paths ? kLongPath : Speeds{}),
      workspace_(workspace),
      network_(transports.outermost),
      to_near_(SendingThrough(transports.within_host, transports, own_members_)),
      to_far_(SendingThrough(transports.outermost, transports, own_members_)),
      steps_(network_, BestKernels(), family),
      other_hosts_(network_, BestKernels()),
      own_host_(transports.within_host, BestKernels()),
      near_(to_near_, BestKernels()),
      far_(to_far_, BestKernels()) {
  std::vector<int> elsewhere;
  for (int member = 0; member < layout_.members; ++member) {
    if (!std::ranges::binary_search(own_members_, member)) elsewhere.push_back(member);
  }
  other_hosts_.Restrict(elsewhere);
  own_host_.Restrict(own_members_);
  for (const Topology::Unit& member : topology_.units(kMembers)) ring_.push_back(member.front());

  Hops hops = FindHops(topology_, steps_.rank());
  if (!hops.within_rack && !hops.within_host) return;
  const bool fits = transports.within_host.capacity() / layout_.members >= kShortestSharedPart;
  hierarchy_.emplace(std::move(hops), transports.outermost, transports.within_rack,
                     fits ? transports.within_host : transports.within_host_by_network);
}

Status Dispatcher::Run(const Call& call) {
  if (call.wire_bytes == 0 && HasSchemes(call.kind)) {
    return Run(call, ChooseScheme(call.kind, call.bytes, layout_, steps_.family(), speeds_,
                                  PartialGrowth(call)));
  }
  if (IsPairwise(call.kind)) return RunPairwise(call);
  if (hierarchy_ && Hierarchy::Runs(call.kind)) return RunHierarchically(call);
  return RunFlat(call, ChooseAlgorithm(call, layout_.members, steps_.family()), steps_);
}

Status Dispatcher::Run(const Call& call, const Scheme& scheme) {
  if (scheme.routing == Routing::kHierarchical && hierarchy_) return RunHierarchically(call);
  if (scheme.routing == Routing::kRing) return RunRing(call);
  if (scheme.algorithm != nullptr) return RunFlat(call, scheme.algorithm, steps_);
  const TreeShape shape =
      scheme.routing == Routing::kChain ? TreeShape::kChain : TreeShape::kBinary;
  const auto along_tree = call.kind == Kind::kReduce ? TreeReduce : TreeBroadcast;
  return along_tree({near_, far_}, topology_, shape, call);
}

// In a routed or a ragged call most members may have nothing for each other.
Status Dispatcher::RunFlat(const Call& call, Algorithm algorithm, Steps& steps) {
  const bool is_sparse = Traits(call.kind).routed || Traits(call.kind).ragged;
  network_.SkipEmptyMessages(false);
  if (is_sparse && BarrierIsCheaper(layout_.members, speeds_)) {
    JAXCOLL_TRY(DisseminationBarrier(steps_));
    network_.SkipEmptyMessages(true);
  }
  return algorithm(steps, call);
}

// The network comes first, so that its last messages leave while the host's ranks exchange theirs.
Status Dispatcher::RunPairwise(const Call& call) {
  const Algorithm algorithm = ChooseAlgorithm(call, layout_.members, AlgorithmFamily::kAuto);
  JAXCOLL_TRY(RunFlat(call, algorithm, other_hosts_));
  return algorithm(own_host_, call);
}

Status Dispatcher::RunHierarchically(const Call& call) {
  workspace_.Open(call, layout_.members);
  JAXCOLL_TRY(hierarchy_->Run(workspace_.call(), workspace_.work(), workspace_.wide_partials()));
  workspace_.Close(call, layout_.members, steps_.rank());
  return {};
}

// The ring leaves each host and each rack once. A long path needs larger chunks than shared memory
// holds.
Status Dispatcher::RunRing(const Call& call) {
  network_.SkipEmptyMessages(false);
  Steps& on_short_paths = steps_.rank() == own_members_.back() ? far_ : near_;
  return RingReduceScatterAlong(ring_, has_long_paths_ ? steps_ : on_short_paths, call);
}

}  // namespace jaxcoll::net
