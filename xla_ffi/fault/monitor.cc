#include "fault/monitor.h"

#include <poll.h>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <system_error>
#include <utility>

#include "fault/interruption.h"

namespace jaxcoll::fault {
namespace {

constexpr int kTickMilliseconds = 50;
// A longer gap between two ticks means that the process was stopped.
constexpr double kPauseSeconds = 1;
// A rank may end just after its part of a call, which the others then have this long to finish.
constexpr double kDrainSeconds = 1;
// How long a coordinator has to answer if it is quiet, and how long if it is not.
constexpr double kAnswerSeconds = 1, kMaxAnswerSeconds = 10;

// A wait in process mode that lasts this long may be part of a cycle.
constexpr double kStandingSeconds = 0.5;

// Never freed: the exit handler uses it after static objects are gone.
std::shared_ptr<Monitor>* held = nullptr;

void Print(const std::string& text) { std::fprintf(stderr, "jaxcoll: %s\n", text.c_str()); }

}  // namespace

std::shared_ptr<Monitor> Monitor::Connect(Job job, int size, int socket, std::string coordinator) {
  // A forked child has no threads to join, and must not shut its parent's socket.
  return {new Monitor(std::move(job), size, socket, std::move(coordinator)),
          [owner = getpid()](Monitor* monitor) {
            if (getpid() == owner) delete monitor;
          }};
}

std::shared_ptr<Monitor> Monitor::Alone(Job job) {
  int sockets[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets) != 0) {
    throw std::system_error(errno, std::generic_category(),
                            "jaxcoll: could not open a Unix socket");
  }
  const std::shared_ptr<Monitor> monitor = Connect(job, 1, sockets[0], "this process");
  monitor->own_server_ = std::make_unique<Server>(job, std::vector<Server::Rank>{{sockets[1]}});
  monitor->server_thread_ = std::thread(&Server::Run, monitor->own_server_.get());
  return monitor;
}

Monitor::Monitor(Job job, int size, int socket, std::string coordinator)
    : size_(size),
      coordinator_(std::move(coordinator)),
      job_(std::move(job)),
      connection_(socket),
      thread_(&Monitor::Run, this) {}

Monitor::~Monitor() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
    if (own_server_) own_server_->Stop();
    if (connection_.is_open()) shutdown(connection_.socket(), SHUT_RDWR);  // Wakes the threads.
  }
  thread_.join();
  if (server_thread_.joinable()) server_thread_.join();
}

void Monitor::HoldUntilExit(std::shared_ptr<Monitor> monitor) {
  held = new std::shared_ptr(std::move(monitor));
  pthread_atfork(nullptr, nullptr, [] {
    if (held != nullptr && (*held)->connection_.is_open()) close((*held)->connection_.socket());
    held = nullptr;
  });
  on_exit(
      [](int status, void*) {
        if (held == nullptr) return;
        Monitor& monitor = **held;
        if (status != 0) return monitor.Fail("exited with status " + std::to_string(status & 0xff));
        std::fflush(nullptr);
        monitor.Finish();
        while (!monitor.WaitForOthers(1)) continue;
        if (const std::optional<std::string> fault = monitor.TakeLateFault()) {
          Print(*fault);
          _exit(1);
        }
      },
      nullptr);
}

Monitor::Wait::Wait(Monitor& monitor, Report report, double seconds_so_far) : monitor_(monitor) {
  const std::lock_guard lock(monitor.mutex_);
  monitor.Announce(report);
  state_ = monitor.waits_.insert(monitor.waits_.end(),
                                 {std::move(report), monitor.Now() - seconds_so_far});
  monitor.Advance(*state_);
}

Monitor::Wait::~Wait() {
  const std::lock_guard lock(monitor_.mutex_);
  if (const Report& report = state_->report; state_->sent && !monitor_.world_.fallback) {
    monitor_.connection_.Send(
        {"resume", DeviceField(report.self.device), std::to_string(report.group)});
    if (report.self.device == kWholeProcess) monitor_.world_.told_standing.reset();
  }
  monitor_.waits_.erase(state_);
}

void Monitor::Raise(Symptom symptom, Report report, std::string detail) {
  const std::lock_guard lock(mutex_);
  if (symptom == Symptom::kError && world_.own_error.empty()) world_.own_error = detail;
  report.detail = std::move(detail);
  Announce(report);
  Send(symptom, report);
  if (world_.verdict && symptom != Symptom::kRefused) FailCalls();
}

void Monitor::Retry(Participant participant) {
  const std::lock_guard lock(mutex_);
  connection_.Send({"retry", DeviceField(participant.device)});
}

Status Monitor::Error(const std::string& call, std::string_view source) {
  std::unique_lock lock(mutex_);
  if (!changed_.wait_for(lock, std::chrono::duration<double>(2 * kMaxAnswerSeconds),
                         [&] { return world_.verdict.has_value(); })) {
    Conclude({call + " failed for no known cause. Look at the other ranks' output."});
  }
  FailCalls();
  world_.error_is_raised = true;
  std::string text = WithOwnCall(world_.verdict->TextFor(call), call, source);
  if (world_.verdict->is_loss() && !world_.own_error.empty()) text += "\n" + world_.own_error;
  return Status::Error(text);
}

void Monitor::CatchUp() {
  const auto is_current = [&] { return Now() - polled_at_.load() < kPauseSeconds; };
  if (is_current()) return;
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, std::chrono::duration<double>(kMaxAnswerSeconds), is_current);
}

void Monitor::CountCalls(u64 group, u64 calls) {
  const std::lock_guard lock(mutex_);
  world_.calls_by_group[group] = std::max(world_.calls_by_group[group], calls);
}

std::shared_ptr<std::atomic<u64>> Monitor::CounterOf(u64 group) {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<std::atomic<u64>>& counter = world_.counters[group];
  return counter ? counter : counter = std::make_shared<std::atomic<u64>>(0);
}

void Monitor::WatchMessages(MessageSource* source) {
  const std::lock_guard lock(mutex_);
  messages_ = source;
}

void Monitor::EndMessages(const std::map<int, Tally>& tallies) {
  const std::lock_guard lock(mutex_);
  messages_ = nullptr;
  TellTallies(tallies);
}

std::optional<std::string> Monitor::TakeLateFault() {
  const std::lock_guard lock(mutex_);
  if (!world_.verdict || !world_.verdict->is_late() ||
      std::exchange(world_.error_is_raised, true)) {
    return {};
  }
  return world_.verdict->text;
}

std::optional<std::string> Monitor::FirstFault(const std::string& call) const {
  const std::lock_guard lock(mutex_);
  if (!world_.verdict) return {};
  return world_.verdict->TextFor(call);
}

void Monitor::Declare(const std::string& text) {
  const std::lock_guard lock(mutex_);
  connection_.Send({"verdict", text});
}

void Monitor::Abort(const std::string& text) {
  const std::lock_guard lock(mutex_);
  world_.verdict_is_shown = true;  // By the caller.
  Conclude({text});
  FailCalls();
}

bool Monitor::IsHealthy() const {
  const std::lock_guard lock(mutex_);
  return !world_.verdict && world_.quiet_ranks.empty() && Now() - heard_at_ < kQuietSeconds;
}

bool Monitor::IsAnyoneMissing() const {
  const bool is_healthy = IsHealthy();
  const std::lock_guard lock(mutex_);
  return !world_.finished && (!is_healthy || world_.any_finished);
}

void Monitor::ReportBlocked(double seconds, double idle_seconds) {
  const std::lock_guard lock(mutex_);
  // A message that trickles in takes next to no CPU. Its call is idle only as long as it stands
  // still.
  if (const auto state = messages_ ? messages_->Sample() : MessageState();
      !state || !state->standing.call.empty()) {
    idle_seconds = std::min(idle_seconds, waits_.empty() ? 0 : Now() - waits_.back().since);
  }
  if (seconds == 0 || connection_.is_flushed()) {
    connection_.Send({"blocked", SecondsField(seconds), SecondsField(idle_seconds),
                      SecondsField(job_.timeout_seconds)});
  }
  if (!waits_.empty() ||
      std::min(seconds, Now() - heard_at_) < SilenceLimit(job_.timeout_seconds)) {
    return;
  }
  const Culprits who(job_, GuessCulprits({}));
  Conclude({who.ranks.empty()
                ? "the coordinator at " + coordinator_ + " stopped answering, and JAX has waited " +
                      Seconds(job_.timeout_seconds) +
                      " since. Check that it is not stopped, and that its host can be reached." +
                      Tag(Fault::kCoordinator, {})
                : TimedOut(who, kProgram, job_.timeout_seconds)});
}

void Monitor::NoteThreads(bool has_several) {
  const std::lock_guard lock(mutex_);
  world_.single_threaded_at = has_several ? 0 : Now();
}

void Monitor::SetHosts(std::vector<std::string> hosts) {
  const std::lock_guard lock(mutex_);
  job_.hosts = std::move(hosts);
}

std::pair<std::set<int>, std::string> Monitor::QuietRanks() const {
  const std::lock_guard lock(mutex_);
  return {world_.quiet_ranks, world_.quiet_names};
}

double Monitor::Silence() const {
  const std::lock_guard lock(mutex_);
  return Now() - heard_at_;
}

void Monitor::Leave() {
  const std::lock_guard lock(mutex_);
  Message message = {"left"};
  for (const auto& [group, calls] : world_.calls_by_group) {
    message.insert(message.end(), {std::to_string(group), std::to_string(calls)});
  }
  connection_.Send(message);
}

void Monitor::Finish() {
  const std::lock_guard lock(mutex_);
  if (!std::exchange(world_.finished, true)) connection_.Send({"done"});
}

void Monitor::Fail(const std::string& how) {
  std::unique_lock lock(mutex_);
  connection_.Send({"failed", how});
  Release();
  const bool names_the_cause = world_.error_is_raised || how.find("jaxcoll: ") != how.npos;
  if (std::exchange(world_.verdict_is_shown, true) || names_the_cause || world_.finished) return;

  // The program's error may be Gloo's, which does not say that another rank failed first.
  changed_.wait_for(lock, std::chrono::duration<double>(kAnswerSeconds),
                    [&] { return world_.verdict || !connection_.is_open(); });
  const std::string own_name = "rank " + std::to_string(job_.rank) + " ";
  if (world_.verdict && !world_.verdict->text.starts_with(own_name)) {
    Print(world_.verdict->TextFor(kProgram));
  }
}

bool Monitor::WaitForOthers(double seconds) {
  std::unique_lock lock(mutex_);
  return changed_.wait_for(lock, std::chrono::duration<double>(seconds),
                           [&] { return world_.released; });
}

void Monitor::Rejoin(double timeout_seconds) {
  const std::lock_guard lock(mutex_);
  job_.timeout_seconds = timeout_seconds;
  world_ = {};
  failed_ = false;
  connection_.Send({"join", std::to_string(++generation_)});
}

void Monitor::Run() {
  std::unique_lock lock(mutex_);
  while (!closing_) {
    const short events = connection_.is_flushed() ? POLLIN : POLLIN | POLLOUT;
    pollfd ready{connection_.is_open() ? connection_.socket() : -1, events, 0};
    lock.unlock();
    poll(&ready, 1, kTickMilliseconds);
    lock.lock();
    if (closing_) return;

    const double now = Now();
    const bool was_paused = now - polled_at_.load() >= kPauseSeconds;
    for (const Message& message : connection_.Receive()) Handle(message);
    if (was_paused) {  // The whole job may have been suspended, which makes nobody late.
      heard_at_ = now;
      for (WaitState& wait : waits_) wait.since = std::min(wait.since + now - polled_at_, now);
    }
    Tick(was_paused);
    polled_at_ = now;
    if (was_paused) changed_.notify_all();
  }
}

void Monitor::Handle(const Message& message) {
  heard_at_ = Now();
  const std::string& word = message[0];
  FieldReader fields(message, size_);
  if (fields.Number() != generation_ || !fields.ok()) return;
  if (word == "heartbeat") {
    world_.quiet_ranks = fields.Ranks();
    world_.quiet_names = fields.Text();
    ranks_on_coordinator_host_ = fields.Ranks();
    world_.any_finished = fields.Number(1);
  } else if (word == "warning") {
    for (WaitState& wait : waits_) wait.warning_asked_at.reset();
    Print("warning: " + fields.Text());
  } else if (word == "verdict") {
    if (std::string text = fields.Text(); fields.ok()) Conclude({std::move(text)});
  } else if (word == "release") {
    Release();
  } else {
    HandleStore(word, fields);
  }
}

void Monitor::Tick(bool was_paused) {
  const double now = Now(), silence = now - heard_at_;
  connection_.Flush();
  if (now >= next_heartbeat_ && connection_.is_flushed()) {
    next_heartbeat_ = now + std::clamp(job_.timeout_seconds / 10, 0.1, 1.0);
    connection_.Send({"heartbeat"});
  }
  if (connection_.state() == Connection::State::kClosed) {
    Conclude({CoordinatorDied(coordinator_, Verdict::kOwnCall)});
  }
  if (!connection_.is_open() || silence > SilenceLimit(job_.timeout_seconds)) Release();
  for (WaitState& wait : waits_) Advance(wait);
  TellStanding();

  if (const auto& fallback = world_.fallback; fallback && !world_.verdict) {
    const double limit = silence > kQuietSeconds ? kAnswerSeconds : kMaxAnswerSeconds;
    if (now - fallback->since > limit) {
      Conclude(Blame(job_, fallback->report, GuessCulprits(fallback->report)));
    }
  }
  if (!world_.verdict) return;
  const bool has_drained = now - world_.verdict_at >= kDrainSeconds;
  if (has_drained || was_paused) FailCalls();
  // The program may be where no call can tell it: in a checkpoint's barrier, say.
  if (has_drained && !world_.finished && !own_server_ &&
      !std::exchange(world_.verdict_is_shown, true)) {
    Print(world_.verdict->TextFor(kProgram));
  }
}

void Monitor::Advance(WaitState& wait) {
  if (world_.verdict) return FailCalls();
  if (world_.fallback && wait.sent) return;
  Report& report = wait.report;
  const double now = Now(), seconds = now - wait.since;
  const double warning_seconds = WarningSeconds(report.timeout_seconds);
  const auto send = [&](Symptom symptom) { Send(*(wait.sent = symptom), report); };

  if (interrupted.load()) {
    report.detail = kInterrupted;
    send(Symptom::kAbandoned);
  } else if (seconds > report.timeout_seconds && wait.sent == Symptom::kSlow) {
    send(Symptom::kTimedOut);
  } else if (seconds > warning_seconds && wait.sent != Symptom::kSlow) {
    send(Symptom::kSlow);
    wait.warning_asked_at = now;
  } else if (!wait.sent && connection_.is_flushed()) {  // No queue grows for a stopped coordinator.
    send(Symptom::kWaiting);
  }
  if (wait.warning_asked_at && now - *wait.warning_asked_at > kAnswerSeconds &&
      now - heard_at_ > kQuietSeconds) {
    wait.warning_asked_at.reset();
    Print("warning: " + DelayWarning({job_, GuessCulprits(report)}, report.name, warning_seconds,
                                     report.timeout_seconds));
  }
}

// A mesh's programs run beside those of process mode, so a wait there does not hold up the rank.
void Monitor::TellStanding() {
  const auto is_of_process = [](const WaitState& wait) {
    return wait.report.self.device == kWholeProcess;
  };
  const auto wait = std::ranges::find_if(waits_, is_of_process);
  if (wait == waits_.end() || !wait->sent || Now() - wait->since < kStandingSeconds ||
      world_.verdict || world_.fallback || !connection_.is_flushed()) {
    return;
  }
  std::optional<MessageState> state = messages_ ? messages_->Sample() : MessageState();
  if (!state) return;
  Standing& standing = state->standing;
  standing.is_threaded |= world_.single_threaded_at < wait->since ||
                          std::ranges::count_if(waits_, is_of_process) > 1 ||
                          wait->report.is_message() == standing.call.empty();

  TellTallies(state->tallies);
  for (const auto& [group, counter] : world_.counters) {
    const u64 calls = counter->load();
    if (std::exchange(world_.told_calls[group], calls) == calls) continue;
    connection_.Send({"calls", std::to_string(group), std::to_string(calls)});
    world_.told_standing.reset();
  }
  if (std::exchange(world_.told_standing, standing) != standing) {
    connection_.Send(StandingMessage(standing));
  }
}

void Monitor::TellTallies(const std::map<int, Tally>& tallies) {
  for (const auto& [peer, tally] : tallies) {
    if (std::exchange(world_.told_tallies[peer], tally) == tally) continue;
    connection_.Send(TallyMessage(peer, tally));
    world_.told_standing.reset();
  }
}

// Completes a report that an engine has handed over, and tells the server of its group.
void Monitor::Announce(Report& report) {
  if (report.timeout_seconds == 0) report.timeout_seconds = job_.timeout_seconds;
  const std::span<const Participant> members = std::exchange(report.members, {});
  if (!world_.announced_groups.insert(report.group).second) return;
  std::set<int> ranks;
  for (const Participant& member : members) ranks.insert(member.process);
  connection_.Send(
      {"group", std::to_string(report.group), std::to_string(members.size()), FormatRuns(ranks)});
}

void Monitor::Send(Symptom symptom, Report& report) {
  report.symptom = symptom;
  Message message = {"report"};
  AppendReport(report, &message);
  connection_.Send(message);
  const bool is_fatal =
      symptom != Symptom::kWaiting && symptom != Symptom::kSlow && symptom != Symptom::kRefused;
  if (is_fatal && !world_.fallback) world_.fallback.emplace(Fallback{report, Now()});
}

// For when the coordinator does not answer.
std::set<int> Monitor::GuessCulprits(const Report& report) const {
  if (report.symptom == Symptom::kError || report.symptom == Symptom::kAbandoned)
    return {job_.rank};
  std::set<int> ranks;
  if (report.peer) ranks.insert(report.peer->process);
  if (report.symptom == Symptom::kMismatch) ranks.insert(job_.rank);
  if (report.symptom == Symptom::kMismatch || report.symptom == Symptom::kPeerLost) return ranks;
  // One host that is cut off explains both the silence and the wait, whoever the peer is.
  const std::set<int>& there = ranks_on_coordinator_host_;
  return there.empty() || there.contains(job_.rank) ? ranks : there;
}

void Monitor::Conclude(Verdict verdict) {
  if (world_.verdict) return;
  world_.verdict = std::move(verdict);
  world_.verdict_at = Now();
  if (!world_.verdict->is_loss() || world_.fallback) FailCalls();
  changed_.notify_all();
}

// The rank at fault may never finish, and nobody needs this one's data any more.
void Monitor::FailCalls() {
  failed_ = true;
  Release();
}

void Monitor::Release() {
  if (!std::exchange(world_.released, true)) changed_.notify_all();
}

}  // namespace jaxcoll::fault
