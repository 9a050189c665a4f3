// The net engine's algorithms for every member of a cluster, over a CountingNetwork.
#pragma once

#include "cpu/net/dispatcher.h"
#include "support/counting_network.h"

namespace jaxcoll {

class CountedCluster {
 public:
  // The network's staging buffers, and those of shared memory, hold `capacity`.
  CountedCluster(const std::vector<Location>& locations, u64 capacity,
                 std::vector<u64> signatures = {})
      : network_((signatures.resize(locations.size()), signatures),
                 {{capacity}, {capacity}, {capacity}, {capacity, /*medium=*/1}}) {
    const Topology topology(locations);
    for (int member = 0; member < std::ssize(locations); ++member) {
      const auto outbox = [&](int index) -> Transport& {
        return network_.transport(member, index);
      };
      members_.push_back(std::make_unique<Engine>(
          topology, net::Transports{outbox(0), outbox(1), outbox(2), outbox(3)}));
    }
  }

  // Numbered by rack and host.
  static std::vector<Location> Locate(Layout layout) {
    std::vector<Location> locations;
    for (int member = 0; member < layout.members; ++member) {
      locations.push_back({member / layout.in_a_rack, member / layout.on_a_host});
    }
    return locations;
  }

  NetworkReport Run(const std::function<Status(int member, net::Dispatcher&)>& body) {
    return network_.Run([&](int member) { return body(member, members_[member]->dispatcher); });
  }

  // Frees all that the member's algorithms hold.
  void Destroy(int member) { members_[member].reset(); }

 private:
  struct Engine {
    Engine(const Topology& topology, net::Transports transports)
        : dispatcher(topology, transports, workspace, false, AlgorithmFamily::kAuto) {}

    Workspace workspace;
    net::Dispatcher dispatcher;
  };

  CountingNetwork network_;
  std::vector<std::unique_ptr<Engine>> members_;
};

}  // namespace jaxcoll
