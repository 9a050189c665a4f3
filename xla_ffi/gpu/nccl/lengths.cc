#include "gpu/nccl/lengths.h"

#include "core/ragged.h"
#include "fault/blame.h"
#include "fault/lengths.h"
#include "gpu/nccl/poll.h"

namespace jaxcoll::nccl {
namespace {

// The totals vouch for this member's own lengths, unless an aborted call has left garbage.
bool StaysWithinLeaves(const Call& call, const Group& group) {
  if (std::ranges::min(call.lengths) < 0) return false;
  std::vector<PeerRows> rows(group.members.size());
  FindRows(call, group.self, rows);
  const PeerRows last = rows.back();
  return last.sent.end() <= static_cast<u64>(call.input_rows) &&
         last.received.end() <= static_cast<u64>(call.output_rows);
}

}  // namespace

Status FetchLengths(NcclEngine& engine, int device, const Group& group, Call& call,
                    std::vector<i32>* on_host) {
  // If the call that exchanged the lengths has failed, that is the error, and not their poison.
  JAXCOLL_TRY(engine.AwaitCalls(device, call.stream));

  const NcclEngine::Options& options = engine.options();
  const double limit = options.job.timeout_seconds;
  const auto await = [&](const std::function<Status(bool*)>& poll) {
    Status status;
    PollUntil([&](double waited) {
      bool ready = false;
      status = poll(&ready);
      if (engine.watchdog().failed()) {
        status = options.monitor->Error(Traits(call.kind).name, call.source);
      } else if (status.ok() && !ready && waited > limit) {
        status = Status::Error(
            Traits(call.kind).name + (" has waited " + Seconds(limit)) + " for the GPU of " +
            NameRank(options.job, options.job.rank) +
            " to compute its lengths. Raise JAXCOLL_TIMEOUT if that work is only slow.");
      }
      return ready || !status.ok();
    });
    return status;
  };
  const cuda::Gpu& gpu = *options.gpus[device];
  const cuda::Gpu::Scope scope(gpu);
  on_host->resize(call.lengths.size());
  JAXCOLL_TRY(gpu.Download(std::as_writable_bytes(std::span(*on_host)),
                           AddressOf(call.lengths.data()), call.stream, await));
  call.lengths = *on_host;
  JAXCOLL_TRY(CheckLengths(call, group.members));
  if (StaysWithinLeaves(call, group)) return {};
  return Status::Error("the lengths of a ragged call were damaged, since an earlier call failed.");
}

}  // namespace jaxcoll::nccl
