// The engine for the CPUs of one host.
#pragma once

#include <map>

#include "core/communicator.h"
#include "cpu/shm/port.h"

namespace jaxcoll {

class ShmEngine final : public Engine {
 public:
  // `fd` and `processes` are as Segment::Attach takes them.
  static Status Start(Job job, std::shared_ptr<fault::Monitor> monitor, int fd,
                      std::vector<shm::HostProcess> processes, std::shared_ptr<ShmEngine>* engine);

  ShmEngine(Job job, std::shared_ptr<fault::Monitor> monitor,
            std::shared_ptr<shm::Segment> segment);

  Status Connect(const Group& group, std::unique_ptr<Communicator>* communicator) override;
  void Stop() override { stopped_ = true; }

  const Job& job() const { return job_; }
  const fault::Monitor& monitor() const { return *monitor_; }
  const shm::Segment& segment() const { return *segment_; }
  shm::Port& port(int endpoint) { return ports_.at(endpoint); }

 private:
  const Job job_;
  const std::shared_ptr<fault::Monitor> monitor_;
  const std::shared_ptr<shm::Segment> segment_;
  std::atomic<bool> stopped_ = false;
  std::atomic<int> peer_accesses_ = 0;
  std::map<int, shm::Port> ports_;  // By endpoint.
};

Status NotInThisJob(const Job& job, Participant member);

}  // namespace jaxcoll
