#include "cpu/net/communicator.h"

#include "cpu/algorithms/algorithms.h"
#include "cpu/algorithms/in_place.h"
#include "cpu/algorithms/partials.h"
#include "cpu/kernels/outputs.h"
#include "fault/lengths.h"
#include "fault/signature.h"

namespace jaxcoll {
namespace {

// Shared memory carries a part for every member of the group at once, and none shorter than this.
constexpr u64 kShortestSharedPart = 256;

u64 CapacityOn(const net::Port& port, int members) {
  return std::max(NetworkCapacity(members), port.links().HasLongPaths() ? kLongPathCapacity : 0);
}

}  // namespace

NetCommunicator::NetCommunicator(const Group& group, DeviceResources resources,
                                 MemberAddresses addresses, u64 local_capacity,
                                 AlgorithmFamily family)
    : group_(group),
      members_hash_(HashMembers(group.members)),
      resources_(resources),
      endpoints_(std::move(addresses.endpoints)),
      layout_(Measure(Topology(addresses.locations))),
      outermost_(resources.port, 0, endpoints_, group.self,
                 CapacityOn(resources.port, layout_.members)),
      within_rack_(resources.port, 1, endpoints_, group.self, outermost_.capacity()),
      within_host_by_network_(resources.port, 2, endpoints_, group.self, outermost_.capacity()),
      within_host_(resources.local_port, std::move(addresses.local_endpoints), group.self,
                   local_capacity),
      steps_(outermost_, BestKernels(), family),
      other_hosts_(outermost_, BestKernels()),
      own_host_(within_host_, BestKernels()) {
  const Topology topology(addresses.locations);
  std::vector<int> elsewhere;
  const Topology::Unit& here = topology.UnitOf(kHosts, group.self);
  for (int member = 0; member < layout_.members; ++member) {
    if (!std::ranges::binary_search(here, member)) elsewhere.push_back(member);
  }
  other_hosts_.Restrict(elsewhere);
  own_host_.Restrict(here);

  Hops hops = FindHops(topology, group.self);
  if (!hops.within_rack && !hops.within_host) return;
  const bool fits = local_capacity / layout_.members >= kShortestSharedPart;
  hierarchy_.emplace(std::move(hops), outermost_, within_rack_,
                     fits ? static_cast<Transport&>(within_host_) : within_host_by_network_);
}

Status NetCommunicator::Run(const Call& call) {
  ++sequence_;
  const fault::ActiveCall active{&call, group_, members_hash_, sequence_,
                                 Sign(call, members_hash_, sequence_)};
  const Status status = resources_.port.Run(active, [&] {
    if (Status refusal = CheckLengths(call, group_.members); !refusal.ok()) {
      resources_.local_port.watch().Refuse(refusal);
      return refusal;
    }
    RequestHugePages(call, layout_.members);
    const IeeeArithmetic arithmetic;
    // Only a program that was compiled for one host, and then run on several, has such leaves.
    if (HasLeafInPlace(call)) return Dispatch(SeparateInputs(call, layout_.members).call());
    return Dispatch(call);
  });
  within_host_.CountTraffic();
  return status;
}

// Going to another thread and back takes about as long as this does at 10 Gbit/s.
bool NetCommunicator::GainsFromOverlap(const Call& call) const { return call.bytes >= 128 << 10; }

Status NetCommunicator::Dispatch(const Call& call) {
  if (call.wire_bytes == 0 && (call.kind == Kind::kAllreduce || call.kind == Kind::kAllgather)) {
    const Speeds speeds = resources_.port.links().HasLongPaths() ? kLongPath : Speeds{};
    const Scheme& scheme =
        ChooseScheme(call.kind, call.bytes, layout_, steps_.family(), speeds, PartialGrowth(call));
    if (!scheme.hierarchical || !hierarchy_) return scheme.algorithm(steps_, call);
  }
  if (IsPairwise(call.kind)) return RunPairwise(call);
  if (hierarchy_ && Hierarchy::Runs(call.kind)) return RunHierarchically(call);
  return ChooseAlgorithm(call, layout_.members, steps_.family())(steps_, call);
}

// The network comes first, so that its last messages leave while the host's ranks exchange theirs.
Status NetCommunicator::RunPairwise(const Call& call) {
  const Algorithm algorithm = ChooseAlgorithm(call, layout_.members, AlgorithmFamily::kAuto);
  JAXCOLL_TRY(algorithm(other_hosts_, call));
  return algorithm(own_host_, call);
}

Status NetCommunicator::RunHierarchically(const Call& call) {
  Workspace& workspace = resources_.workspace;
  workspace.Open(call, layout_.members);
  JAXCOLL_TRY(hierarchy_->Run(workspace.call(), workspace.work(), workspace.wide_partials()));
  workspace.Close(call, layout_.members, group_.self);
  return {};
}

}  // namespace jaxcoll
