#include "cpu/shm/communicator.h"

#include <cstring>
#include <thread>

#include "cpu/algorithms/algorithms.h"
#include "cpu/algorithms/pair.h"
#include "cpu/kernels/outputs.h"
#include "fault/lengths.h"
#include "fault/signature.h"

namespace jaxcoll {

ShmCommunicator::ShmCommunicator(const Group& group, shm::Port& port, std::vector<int> endpoints,
                                 u64 capacity, AlgorithmFamily family,
                                 std::atomic<int>& peer_accesses)
    : group_(group),
      members_hash_(HashMembers(group_.members)),
      port_(port),
      transport_(port, std::move(endpoints), group.self, capacity),
      steps_(transport_, BestKernels(), family),
      peer_accesses_(peer_accesses) {
  if (std::ranges::count(group_.members, group_.members[0].process, &Participant::process) ==
      steps_.size()) {
    peer_access_.emplace(BestKernels(), group.self, steps_.size());
  }
}

Status ShmCommunicator::Run(const Call& call) {
  ++sequence_;
  JAXCOLL_TRY(
      port_.Begin({&call, group_, members_hash_, sequence_, Sign(call, members_hash_, sequence_)}));
  if (Status status = CheckLengths(call, group_.members); !status.ok()) {
    port_.watch().Refuse(status);
    return status;
  }
  steps_.set_outputs_are_fresh(RequestHugePages(call, steps_.size()));
  const IeeeArithmetic arithmetic;
  Status status;
  const bool is_auto = steps_.family() == AlgorithmFamily::kAuto;
  if (is_auto && peer_access_ && PeerAccess::Suits(call)) {
    status = RunWithPeerAccess(call);
    // XLA frees a failed call's buffers, which other devices may still be reading. That ends soon:
    // they only compute, and none begins after a fault.
    while (!status.ok() && peer_accesses_.load() > 0) std::this_thread::yield();
  } else if (is_auto && transport_.size() == 2 && SuitsPair(call)) {
    status = RunPair(steps_, call);
  } else {
    status = ChooseAlgorithm(call, transport_.size(), steps_.family())(steps_, call);
  }
  transport_.CountTraffic();
  port_.PrefetchForNextCall(call.bytes);
  return status;
}

// Going to another thread and back costs two wake-ups, a few percent of a call this long. Where the
// participants fill the cores it costs up to half, since the woken threads may share one. Only the
// buckets of a tree still go: the program computes the next while one waits for a late peer.
bool ShmCommunicator::GainsFromOverlap(const Call& call) const {
  return call.bytes >= 8 << 20 && (port_.has_spare_cores() || call.tag != 0);
}

Status ShmCommunicator::RunWithPeerAccess(const Call& call) {
  JAXCOLL_TRY(Barrier(call));
  ++peer_accesses_;
  const Status status = port_.watch().Check();
  if (status.ok()) bytes_sent.fetch_add(peer_access_->Run(), std::memory_order_relaxed);
  --peer_accesses_;
  JAXCOLL_TRY(status);
  return Barrier(call);
}

// Returns once every member has come this far, and has shared the address of its Call.
Status ShmCommunicator::Barrier(const Call& call) {
  const std::span<const Call*> calls = peer_access_->calls();
  calls[steps_.rank()] = &call;
  std::byte* buffer;
  JAXCOLL_TRY(transport_.Stage(&buffer));
  std::memcpy(buffer, &calls[steps_.rank()], sizeof(calls[0]));
  JAXCOLL_TRY(steps_.SendToPeers(buffer, sizeof(calls[0])));
  return steps_.ForEachPeer([&](int peer) {
    const std::byte* data;
    JAXCOLL_TRY(transport_.Receive(peer, sizeof(calls[0]), &data));
    std::memcpy(&calls[peer], data, sizeof(calls[0]));
    transport_.Release(peer);
    return Status();
  });
}

}  // namespace jaxcoll
