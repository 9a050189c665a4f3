// The real shm engine, on threads and forked processes.
#pragma once

#include <functional>

#include "cpu/shm/segment.h"
#include "fault/monitor.h"
#include "runtime/registry.h"
#include "support/exercise.h"

namespace jaxcoll {

struct HostSpec {
  int processes = 1;
  int devices = 1;  // Of each.
  AlgorithmFamily algorithms = AlgorithmFamily::kAuto;
  double timeout_seconds = 60;
};

// One process's view of the job.
class Process {
 public:
  Process(const HostSpec& spec, int rank, std::shared_ptr<shm::Segment> segment,
          std::shared_ptr<fault::Monitor> monitor);
  ~Process();

  // Stops the engine, and tells the other ranks.
  void Leave() const;

  int rank() const { return registry_->rank(); }
  Registry& registry() const { return *registry_; }
  const std::vector<Participant>& all_devices() const { return all_devices_; }

  // Runs `body` on a thread for each local device, with its index in all_devices().
  void OnEachDevice(const std::function<void(int self)>& body) const;

  Status Run(const Group& group, const Call& call) const;

  // Expects the call to succeed with the right result.
  void Check(const Group& group, const CallSpec& spec) const;

  // Expects it to fail, with each of `parts` in the error.
  void CheckFails(const Group& group, const CallSpec& spec, std::vector<std::string> parts) const;

 private:
  const std::shared_ptr<fault::Monitor> monitor_;
  std::unique_ptr<Registry> registry_ = std::make_unique<Registry>();
  std::vector<Participant> all_devices_;
};

// Runs `body` in each process, and expects all to pass. Rank `victim` is instead expected to be
// killed, or to stop: it is then killed after the others.
//
// ThreadSanitizer sees neither the races of another process nor the order that it imposes. So in
// that build, a job without a victim has a thread for each process, and one mapping for all.
void RunOnHost(const HostSpec& spec, const std::function<void(Process&)>& body, int victim = -1);

}  // namespace jaxcoll
