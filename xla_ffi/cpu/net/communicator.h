// A group whose members are on several hosts.
#pragma once

#include "core/communicator.h"
#include "cpu/net/dispatcher.h"
#include "cpu/net/transport.h"
#include "cpu/shm/transport.h"

namespace jaxcoll {

// What one participant's groups share.
struct DeviceResources {
  net::Port& port;
  shm::Port& local_port;
  Workspace& workspace;
};

// By member.
struct MemberAddresses {
  std::vector<Location> locations;
  std::vector<int> endpoints;        // In the directory.
  std::vector<int> local_endpoints;  // In the segment, or -1 on another host.
};

class NetCommunicator final : public Communicator {
 public:
  NetCommunicator(const Group& group, DeviceResources resources, MemberAddresses addresses,
                  u64 local_capacity, AlgorithmFamily family);
  ~NetCommunicator() override {
    resources_.local_port.watch().monitor().CountCalls(members_hash_, sequence_);
  }

  Status Run(const Call& call) override;
  bool GainsFromOverlap(const Call& call) const override;

 private:
  const Group group_;
  const u64 members_hash_;
  const DeviceResources resources_;
  const std::vector<int> endpoints_;
  net::NetTransport outermost_, within_rack_, within_host_by_network_;
  shm::ShmTransport within_host_;
  net::Dispatcher dispatcher_;
  u64 sequence_ = 0;
};

}  // namespace jaxcoll
