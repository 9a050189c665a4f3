#include "gpu/nccl/engine.h"

#include <cstring>

#include "gpu/nccl/communicator.h"
#include "gpu/nccl/poll.h"
#include "trace/dump.h"

namespace jaxcoll {

Status NcclEngine::Start(Options options, std::shared_ptr<NcclEngine>* engine) {
  const nccl::Api* api;
  JAXCOLL_TRY(nccl::LoadApi(&api));
  std::vector<cuda::SharedWord> failed;
  for (cuda::Gpu* gpu : options.gpus) JAXCOLL_TRY(gpu->NewWord(&failed.emplace_back()));
  engine->reset(new NcclEngine(*api, std::move(options), std::move(failed)));
  return {};
}

Status NcclEngine::Watch(const std::shared_ptr<nccl::GroupState>& group) {
  nccl::CallLog& log = group->log;
  for (cuda::SharedWord* word : {&log.started, &log.succeeded, &log.mismatched}) {
    JAXCOLL_TRY(options_.gpus.at(group->device())->NewWord(word));
  }
  watchdog_.Watch(group);
  return {};
}

Status NcclEngine::FindGroup(const Group& group, nccl::GroupState** state) {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<nccl::GroupState>& known = groups_[{HashMembers(group.members), group.self}];
  if (known == nullptr) {
    const auto fresh = std::make_shared<nccl::GroupState>(api_, group);
    JAXCOLL_TRY(Watch(fresh));
    known = fresh;
  }
  *state = known.get();
  return {};
}

Status NcclEngine::Connect(const Group& group, std::unique_ptr<Communicator>* communicator) {
  nccl::GroupState* state;
  JAXCOLL_TRY(FindGroup(group, &state));
  std::vector<Location> locations;
  for (const Participant& each : group.members)
    locations.push_back(options_.locations[each.process]);
  const std::lock_guard lock(mutex_);
  *communicator = std::make_unique<NcclCommunicator>(
      *this, *state, arrivals_[state->id], calls_in_set_[{state->set_id, state->device()}],
      Measure(Topology(locations)));
  return {};
}

Status NcclEngine::Join(nccl::GroupState& group) {
  nccl::UniqueId id;
  JAXCOLL_TRY(ShareId(group, &id));
  JAXCOLL_TRY(group.comm->Connect(id));
  return AwaitComm(group);
}

Status NcclEngine::ShareId(const nccl::GroupState& group, nccl::UniqueId* id) {
  const std::string key = "nccl id " + std::to_string(group.id);
  if (group.self == 0) {
    JAXCOLL_TRY(api_.Check(api_.ncclGetUniqueId(id)));
    options_.monitor->Put(key, {id->bytes, sizeof(*id)});
    return {};
  }
  return Await(group, [&](bool* ready) {
    const std::optional<std::string> value = options_.monitor->Get(key, 0);
    *ready = value && value->size() == sizeof(*id);
    if (*ready) std::memcpy(id->bytes, value->data(), sizeof(*id));
    return Status();
  });
}

Status NcclEngine::Split(const Group& parent, const Group& child) {
  nccl::GroupState *whole, *part = nullptr;
  JAXCOLL_TRY(FindGroup(parent, &whole));
  if (!whole->comm->is_begun()) return {};
  if (child.members.size() > 1) JAXCOLL_TRY(FindGroup(child, &part));
  // A child that has connected has done so on all of its members, as their calls have finished.
  if (part != nullptr && part->comm->is_begun()) part = nullptr;
  const int color = part == nullptr ? nccl::kNoColor
                                    : std::ranges::find(whole->members, child.members[0]) -
                                          whole->members.begin();

  const cuda::Gpu::Scope scope(*options_.gpus[whole->device()]);
  Status status = whole->comm->Split(color, child.self);
  if (status.ok()) status = AwaitComm(*whole);
  if (status.ok() && part != nullptr) status = whole->comm->GiveChild(*part->comm);
  if (status.ok()) return {};
  // The parent is of no more use, and the other members may be waiting in it.
  if (!watchdog_.failed()) {
    options_.monitor->Declare("split failed on " + NameRank(options_.job, options_.job.rank) +
                              ". " + status.reason() + Tag(Fault::kError, {options_.job.rank}));
  }
  return Error({.name = "split", .description = "", .source = ""});
}

Status NcclEngine::Launch(nccl::GroupState& group, cuda::Stream stream,
                          const std::function<Status()>& enqueue) {
  if (watchdog_.stopping()) watchdog_.Raise(group, fault::Symptom::kAbandoned);
  if (!watchdog_.failed()) {
    const Status status = enqueue();
    if (status.ok()) return {};
    if (!watchdog_.failed()) watchdog_.Raise(group, fault::Symptom::kError, status.reason());
  }
  return FailProgram(group.device(), stream, group.log.Find(group.log.progress().issued));
}

Status NcclEngine::AwaitComm(const nccl::GroupState& group) {
  return Await(group, [&](bool* ready) { return group.comm->Poll(ready); });
}

Status NcclEngine::Await(const nccl::GroupState& group, const std::function<Status(bool*)>& poll) {
  const double limit = std::max(options_.job.timeout_seconds, watchdog_.timeout_seconds.load());
  Status status;
  nccl::PollUntil([&](double waited) {
    bool ready = false;
    status = poll(&ready);
    if (ready || !status.ok()) return true;
    if (watchdog_.failed()) status = Status::Error("the engine has failed.");
    // The watchdog keeps the deadline of a call that has started, and can name the late rank.
    if (waited > limit && !group.log.progress().running()) {
      status =
          Status::Error(group.log.progress().pending()
                            ? "Its GPU has been busy with earlier work for " + Seconds(limit) +
                                  ". Raise JAXCOLL_TIMEOUT if that work is only slow."
                            : "NCCL has not connected after " + Seconds(limit) +
                                  ". Check the network between the ranks with NCCL_DEBUG=INFO.");
    }
    return !status.ok();
  });
  return status;
}

void NcclEngine::Stop() {
  watchdog_.Stop();
  std::map<std::pair<u64, int>, u64> succeeded;  // By set_id and device.
  for (const auto& group : watchdog_.groups()) {
    succeeded[{group->set_id, group->device()}] += group->log.progress().succeeded;
  }
  for (const auto& [key, calls] : succeeded) options_.monitor->CountCalls(key.first, calls);
}

void NcclEngine::Close() {
  watchdog_.AbortAll();
  const auto groups = watchdog_.groups();
  // The kernels of a failed call may still be queued, and would write to the words.
  if (std::ranges::any_of(groups, [](auto& group) { return group->log.progress().pending(); })) {
    return;
  }
  for (size_t i = 0; i < failed_.size(); ++i) options_.gpus[i]->FreeWord(failed_[i]);
  for (const auto& group : groups) {
    const nccl::CallLog& log = group->log;
    for (const cuda::SharedWord& word : {log.started, log.succeeded, log.mismatched}) {
      options_.gpus[group->device()]->FreeWord(word);
    }
  }
}

Status NcclEngine::AwaitCalls(int device, cuda::Stream stream) {
  if (!options_.programs_wait) return {};
  for (const auto& group : watchdog_.groups()) {
    const nccl::CallLog& log = group->log;
    const u64 last = log.progress().issued;
    if (group->device() != device || last == group->awaited) continue;
    // The watchdog keeps the deadline.
    nccl::PollUntil([&](double) { return log.succeeded.Load() >= last || watchdog_.failed(); });
    // If this process was stopped, its peers may have given up and aborted meanwhile. The call can
    // then seem to succeed, with garbage.
    options_.monitor->CatchUp();
    if (watchdog_.failed()) {
      return FailProgram(device, stream, log.Find(std::min(log.progress().oldest(), last)));
    }
    group->awaited = last;
  }
  return {};
}

Status NcclEngine::Check() {
  if (!watchdog_.failed()) return {};
  for (const auto& group : watchdog_.groups()) {
    const nccl::Progress progress = group->log.progress();
    if (progress.pending()) return Error(group->log.Find(progress.oldest()));
  }
  return {};
}

Status NcclEngine::FailProgram(int device, cuda::Stream stream, const nccl::LoggedCall& call) {
  const Status error = Error(call);
  // XLA frees a failed program's buffers, which the kernels that are queued still use.
  const cuda::Gpu& gpu = *options_.gpus[device];
  const cuda::Gpu::Scope scope(gpu);
  nccl::PollUntil([&](double waited) {
    bool idle;
    return !gpu.Poll(stream, &idle).ok() || idle ||
           waited > nccl::kAbortDelaySeconds + nccl::kAbortSeconds;
  });
  return error;
}

Status NcclEngine::Error(const nccl::LoggedCall& call) {
  const Status error = options_.monitor->Error(call.name, call.source);
  if (!has_reported_.exchange(true)) trace::Dump(trace::Cause::kFault);
  return error;
}

// Never destroyed: XLA's threads may still be in a call while the process exits.
Registry& CudaRegistry() {
  static Registry& registry = *new Registry;
  return registry;
}

}  // namespace jaxcoll
