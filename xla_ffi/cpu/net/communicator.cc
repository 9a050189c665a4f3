#include "cpu/net/communicator.h"

#include <optional>

#include "cpu/algorithms/in_place.h"
#include "cpu/kernels/outputs.h"
#include "fault/lengths.h"
#include "fault/signature.h"

namespace jaxcoll {
namespace {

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
      outermost_(resources.port, 0, endpoints_, group.self,
                 CapacityOn(resources.port, endpoints_.size())),
      within_rack_(resources.port, 1, endpoints_, group.self, outermost_.capacity()),
      within_host_by_network_(resources.port, 2, endpoints_, group.self, outermost_.capacity()),
      within_host_(resources.local_port, std::move(addresses.local_endpoints), group.self,
                   local_capacity),
      dispatcher_(Topology(addresses.locations),
                  {outermost_, within_rack_, within_host_by_network_, within_host_},
                  resources.workspace, resources.port.links().HasLongPaths(), family) {}

Status NetCommunicator::Run(const Call& call) {
  ++sequence_;
  const fault::ActiveCall active{&call, group_, members_hash_, sequence_,
                                 Sign(call, members_hash_, sequence_)};
  std::optional<SeparateInputs> separate;  // Sends read its copies until the port has drained.
  const Status status = resources_.port.Run(active, [&] {
    if (Status refusal = CheckLengths(call, group_.members); !refusal.ok()) {
      resources_.local_port.watch().Refuse(refusal);
      return refusal;
    }
    RequestHugePages(call, endpoints_.size());
    const IeeeArithmetic arithmetic;
    // Only a program that was compiled for one host, and then run on several, has such leaves
    // in another call than an allreduce.
    if (call.kind != Kind::kAllreduce && HasLeafInPlace(call))
      return dispatcher_.Run(separate.emplace(call, endpoints_.size()).call());
    return dispatcher_.Run(call);
  });
  within_host_.CountTraffic();
  return status;
}

// Going to another thread and back takes about as long as this does at 10 Gbit/s.
bool NetCommunicator::GainsFromOverlap(const Call& call) const { return call.bytes >= 128 << 10; }

}  // namespace jaxcoll
