#include "gpu/nccl/watchdog.h"

#include <algorithm>
#include <future>

namespace jaxcoll::nccl {
namespace {

using fault::Symptom;

constexpr std::chrono::milliseconds kPeriod(20);

}  // namespace

Watchdog::Watchdog(fault::Monitor& monitor, std::vector<cuda::SharedWord> failed)
    : monitor_(monitor), failed_(std::move(failed)), thread_(&Watchdog::Run, this) {}

void Watchdog::Watch(std::shared_ptr<GroupState> group) {
  const std::lock_guard lock(mutex_);
  watched_.emplace_back().group = std::move(group);
}

std::vector<std::shared_ptr<GroupState>> Watchdog::groups() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<GroupState>> groups;
  for (const Watched& watched : watched_) groups.push_back(watched.group);
  return groups;
}

bool Watchdog::failed() const {
  return monitor_.failed() || std::ranges::any_of(failed_, &cuda::SharedWord::Load);
}

void Watchdog::Raise(const GroupState& group, Symptom symptom, std::string detail) {
  const std::lock_guard lock(mutex_);
  for (Watched& watched : watched_) {
    if (watched.group.get() == &group) Raise(watched, symptom, detail);
  }
}

void Watchdog::Stop() {
  if (stopping_.exchange(true)) return;
  stop_requested_.notify_all();
  thread_.join();
}

// One abort can wait for a kernel of another communicator, so all go at once. One that is stuck in
// NCCL is left behind.
void Watchdog::AbortAll() const {
  std::vector<std::future<void>> aborts;
  for (const std::shared_ptr<GroupState>& group : groups()) {
    std::packaged_task<void()> abort([group] { group->comm->Abort(); });
    aborts.push_back(abort.get_future());
    std::thread(std::move(abort)).detach();
  }
  const auto deadline =
      std::chrono::steady_clock::now() + std::chrono::duration<double>(kAbortSeconds);
  for (const std::future<void>& abort : aborts) abort.wait_until(deadline);
}

void Watchdog::Run() {
  std::unique_lock lock(mutex_);
  bool pending;
  for (std::optional<Stopwatch> since_verdict;; stop_requested_.wait_for(lock, kPeriod)) {
    const bool stopping = stopping_.load();  // First: a call that is logged later sees it too.
    if (monitor_.failed()) FailCalls();
    pending = false;
    for (Watched& watched : watched_) {
      Inspect(watched);
      pending |= watched.group->log.progress().pending();
    }
    if (!since_verdict && failed() && monitor_.FirstFault("")) since_verdict.emplace();
    if (pending ? since_verdict && since_verdict->seconds() > kAbortDelaySeconds : stopping) break;
  }
  for (Watched& watched : watched_) watched.wait.reset();
  lock.unlock();
  if (pending) AbortAll();
}

void Watchdog::Inspect(Watched& watched) {
  GroupState& group = *watched.group;
  if (watched.raised) return;
  if (group.log.mismatched.Load() != 0) return Raise(watched, Symptom::kMismatch);

  const Progress progress = group.log.progress();
  // The clock starts with the GPU: a long computation before a call is not a wait.
  const u64 running = progress.running() ? progress.oldest() : 0;
  if (std::exchange(watched.running, running) != running) {
    watched.stopwatch = {};
    watched.wait.reset();
  }
  // An idle communicator's error, such as that of a peer that has finished, harms no call.
  if (!progress.pending()) return;

  bool ready;
  if (const Status status = group.comm->Poll(&ready); !status.ok()) {
    Raise(watched, Symptom::kError, status.reason());
  } else if (stopping_ && !failed()) {
    Raise(watched, Symptom::kAbandoned);
  } else if (running != 0 && !watched.wait && watched.stopwatch.seconds() > fault::kReportSeconds) {
    fault::Report report = ReportOn(group);
    report.peer = group.peer;
    watched.wait.emplace(monitor_, std::move(report), watched.stopwatch.seconds());
  }
}

void Watchdog::Raise(Watched& watched, Symptom symptom, std::string detail) {
  if (std::exchange(watched.raised, true)) return;
  monitor_.Raise(symptom, ReportOn(*watched.group), std::move(detail));
  FailCalls();  // Not sooner, or a program could make its error without NCCL's reason.
}

void Watchdog::FailCalls() const {
  for (const cuda::SharedWord& word : failed_) word.Store(1);
}

fault::Report Watchdog::ReportOn(const GroupState& group) const {
  const Progress progress = group.log.progress();
  LoggedCall call = group.log.Find(std::min(progress.oldest(), progress.issued));
  return {.members = group.members,
          .self = group.members[group.self],
          .group = group.set_id,
          .sequence = call.sequence_in_set,
          .signature = call.signature,
          .name = std::move(call.name),
          .description = std::move(call.description),
          .timeout_seconds = timeout_seconds.load()};
}

}  // namespace jaxcoll::nccl
