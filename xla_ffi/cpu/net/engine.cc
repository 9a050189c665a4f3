#include "cpu/net/engine.h"

#include <list>

#include "cpu/net/communicator.h"

namespace jaxcoll {

NetEngine::NetEngine(std::shared_ptr<ShmEngine> host,
                     std::vector<std::unique_ptr<net::Links>> links, net::Directory directory,
                     std::vector<Location> locations)
    : host_(std::move(host)),
      directory_(std::move(directory)),
      locations_(std::move(locations)),
      workspaces_(links.size()) {
  Participant participant{host_->job().rank, kWholeProcess};
  for (std::unique_ptr<net::Links>& each : links) {
    const int local = host_->segment().FindEndpoint(participant);
    ports_.emplace_back(std::move(each), directory_, host_->port(local));
    ++participant.device;
  }
  if (ports_.front().links().NeedsProgressWhileIdle()) {
    progress_thread_ = std::thread([this] { ProgressIdlePorts(); });
  }
}

NetEngine::~NetEngine() {
  {
    const std::lock_guard lock(mutex_);
    ends_ = true;
  }
  ending_.notify_one();
  if (progress_thread_.joinable()) progress_thread_.join();
  if (host_->monitor().IsHealthy()) return;
  // Links whose closing could wait for a peer stay until the process ends.
  if (!std::ranges::all_of(ports_, [](net::Port& port) { return port.links().Abort(); })) {
    static std::mutex mutex;
    static auto& abandoned = *new std::list<std::deque<net::Port>>;
    const std::lock_guard lock(mutex);
    abandoned.push_back(std::move(ports_));
  }
}

void NetEngine::ProgressIdlePorts() {
  constexpr auto kInterval = std::chrono::milliseconds(50);
  std::unique_lock lock(mutex_);
  while (!ending_.wait_for(lock, kInterval, [&] { return ends_; })) {
    for (net::Port& port : ports_) port.ProgressIfIdle();
  }
}

Status NetEngine::Connect(const Group& group, std::unique_ptr<Communicator>* communicator) {
  MemberAddresses addresses;
  for (const Participant& member : group.members) {
    addresses.endpoints.push_back(directory_.Find(member));
    if (addresses.endpoints.back() < 0) return NotInThisJob(host_->job(), member);
    addresses.local_endpoints.push_back(host_->segment().FindEndpoint(member));
    addresses.locations.push_back(locations_[member.process]);
  }
  if (std::ranges::min(addresses.local_endpoints) >= 0) return host_->Connect(group, communicator);

  JAXCOLL_TRY(host_->segment().ReserveOutbox(addresses.local_endpoints[group.self]));
  const int index = 1 + group.members[group.self].device;
  const DeviceResources resources{ports_[index], host_->port(addresses.local_endpoints[group.self]),
                                  workspaces_[index]};
  *communicator =
      std::make_unique<NetCommunicator>(group, resources, std::move(addresses),
                                        host_->segment().buffer_bytes(), host_->job().algorithms);
  return {};
}

}  // namespace jaxcoll
