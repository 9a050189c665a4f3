#include "cpu/shm/engine.h"

#include "cpu/shm/communicator.h"

namespace jaxcoll {

Status ShmEngine::Start(Job job, std::shared_ptr<fault::Monitor> monitor, int fd,
                        std::vector<shm::HostProcess> processes,
                        std::shared_ptr<ShmEngine>* engine) {
  std::unique_ptr<shm::Segment> segment;
  JAXCOLL_TRY(shm::Segment::Attach(fd, job.rank, std::move(processes), &segment));
  *engine = std::make_shared<ShmEngine>(std::move(job), std::move(monitor), std::move(segment));
  return {};
}

ShmEngine::ShmEngine(Job job, std::shared_ptr<fault::Monitor> monitor,
                     std::shared_ptr<shm::Segment> segment)
    : job_(std::move(job)), monitor_(std::move(monitor)), segment_(std::move(segment)) {
  for (int endpoint = 0; endpoint < segment_->endpoints(); ++endpoint) {
    if (segment_->participant(endpoint).process != job_.rank) continue;
    ports_.try_emplace(endpoint, *segment_, endpoint, fault::CallWatch(*monitor_, stopped_));
  }
}

Status ShmEngine::Connect(const Group& group, std::unique_ptr<Communicator>* communicator) {
  std::vector<int> endpoints;
  for (const Participant& member : group.members) {
    endpoints.push_back(segment_->FindEndpoint(member));
    if (endpoints.back() < 0) return NotInThisJob(job_, member);
  }
  JAXCOLL_TRY(segment_->ReserveOutbox(endpoints[group.self]));
  shm::Port& own = port(endpoints[group.self]);
  *communicator = std::make_unique<ShmCommunicator>(
      group, own, std::move(endpoints), segment_->buffer_bytes(), job_.algorithms, peer_accesses_);
  return {};
}

Status NotInThisJob(const Job& job, Participant member) {
  return Status::Error("the program names device " + std::to_string(member.device) + " of " +
                       NameRank(job, member.process) +
                       ", which does not exist. Compile it again in this job.");
}

}  // namespace jaxcoll
