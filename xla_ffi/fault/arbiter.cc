#include "fault/arbiter.h"

#include <limits>
#include <utility>

#include "fault/signature.h"

namespace jaxcoll::fault {
namespace {

// How long the cause of a symptom has to show up. It is longer than a wait takes to be reported.
constexpr double kCauseSeconds = 0.5;
// How long a death has to show up, once another rank has failed.
constexpr double kDeathSeconds = 0.2;
// How long the members of a call that differs have to reach it, and so to vote.
constexpr double kVoteSeconds = 2;
// How long a group that has refused a call has to make its next one, if another group waits.
constexpr double kRetrySeconds = 3;
// How long all unfinished ranks must be idle inside JAX before that counts as a deadlock.
constexpr double kDeadlockSeconds = 2;

// How often all waits, or all ranks, are looked at.
constexpr double kScanSeconds = 0.2;
// Each follows the waits of the whole job. Further warnings repeat the last one's result.
constexpr int kMaxSearchesPerSecond = 32;

constexpr i32 kAnyDevice = std::numeric_limits<i32>::min();

std::pair<i32, i32> KeyOf(Participant participant) {
  return {participant.process, participant.device};
}

}  // namespace

Verdict Blame(const Job& job, const Report& report, const std::set<int>& ranks) {
  const Culprits who(job, ranks);
  switch (report.symptom) {
    case Symptom::kMismatch:
      if (report.is_message()) return {report.detail};
      return {who.names + " made different calls, at " + report.name +
              ". Every rank must make the same calls in the same order, with the same shapes, "
              "dtypes and arguments." +
              Tag(Fault::kMismatch, ranks)};
    case Symptom::kPeerLost:
      return {DiedBefore(who, report.name, report.detail)};
    case Symptom::kError:
      return {report.name + " failed on " + who.names + ". " + report.detail +
              Tag(Fault::kError, ranks)};
    case Symptom::kAbandoned:
      return {LeftBefore(who, report.name, report.detail)};
    default:
      if (!ranks.empty()) {
        const bool has_advice = report.is_message() && !report.detail.empty();
        return {TimedOut(who, report.name, report.timeout_seconds) +
                (has_advice ? "\n" + report.detail : "")};
      }
      return {report.name + " has not finished after " + Seconds(report.timeout_seconds) + " on " +
              NameRank(job, report.self.process) +
              ". Check the network between the ranks, on GPUs with NCCL_DEBUG=INFO, or raise "
              "JAXCOLL_TIMEOUT." +
              Tag(Fault::kTimeout, ranks)};
  }
}

void Arbiter::Tick(double now) {
  now_ = now;
  if (verdict_) return;
  if (vote_) return CountVotes();
  if (suspicion_ && now_ >= suspicion_->deadline) OnVerdict(suspicion_->verdict);
  if (now_ - waits_checked_at_ < kScanSeconds) return;
  waits_checked_at_ = now_;
  CheckRefusals();
  CheckWaitGraph();
}

void Arbiter::OnGroup(u64 group, u64 size, const std::set<int>& ranks) {
  if (!groups_.try_emplace(group, GroupState{size, {ranks.begin(), ranks.end()}}).second) return;
  for (const int rank : ranks) {
    groups_by_rank_.emplace(rank, group);
    if (departures_.contains(rank)) NoteDeparture(group, rank);
  }
}

std::optional<std::string> Arbiter::OnReport(Report report) {
  if (verdict_ || !groups_.contains(report.group)) return {};
  const int rank = report.self.process;
  if (report.symptom == Symptom::kRefused) {
    refusals_[KeyOf(report.self)] = report.detail;
    return {};
  }
  const auto place =
      waits_.try_emplace({rank, report.self.device, report.group}, Wait{{}, now_}).first;
  const Report& kept = place->second.report = std::move(report);
  if (!kept.is_message()) CompareSignatures(kept);
  CheckDeparture(kept);

  switch (kept.symptom) {
    case Symptom::kMismatch:
      if (kept.is_message()) OnVerdict(Blame(job_, kept, {}));
      break;
    case Symptom::kPeerLost:
      Suspect(Evidence::kTransportError,
              Blame(job_, kept, {kept.peer.value_or(kept.self).process}));
      break;
    case Symptom::kError:
      if (!CanSuspect(Evidence::kTransportError)) break;
      if (const Culprits quiet(job_, QuietMembers(kept)); !quiet.ranks.empty()) {
        Suspect(Evidence::kTransportError, {quiet.names + " stopped answering during " + kept.name +
                                            ". Look at its output and its host.\n" + kept.detail +
                                            Tag(Fault::kDied, quiet.ranks)});
      }
      Suspect(Evidence::kTransportError, Blame(job_, kept, {rank}));
      break;
    case Symptom::kAbandoned:
      if (!vote_ && !suspicion_) OnVerdict(Blame(job_, kept, {rank}));
      break;
    case Symptom::kSlow:
      return Warn(kept);
    case Symptom::kTimedOut:
      if (vote_ || suspicion_) break;
      if (const Culprits who(job_, FindRanksAroundACut(kept)); who.ranks.size() > 1) {
        OnVerdict({who.names + " wait for each other in " + kept.name + ", after " +
                   Seconds(kept.timeout_seconds) +
                   ". The network between two of them is cut or very slow. Check it with jaxcoll "
                   "doctor, or raise JAXCOLL_TIMEOUT." +
                   Tag(Fault::kTimeout, {})});
      } else {
        OnVerdict(Blame(job_, kept, FindLate(kept)));
      }
      break;
    default:
      break;
  }
  return {};
}

std::string Arbiter::Warn(const Report& report) {
  if (now_ - searches_.since >= 1) searches_ = {now_};
  const CallKey call{report.group, report.sequence};
  if (++searches_.count <= kMaxSearchesPerSecond) {
    searches_.call = call;
    searches_.late.emplace(job_, FindLate(report));
  }
  const bool is_known =
      searches_.count <= kMaxSearchesPerSecond || (searches_.call == call && !report.is_message());
  const Culprits nobody(job_, {});
  return DelayWarning(is_known ? *searches_.late : nobody, report.name,
                      WarningSeconds(report.timeout_seconds), report.timeout_seconds);
}

void Arbiter::OnResume(Participant participant, u64 group) {
  waits_.erase({participant.process, participant.device, group});
  if (participant.device == kWholeProcess) graph_.OnResume(participant.process);
}

void Arbiter::OnRetry(Participant participant) { refusals_.erase(KeyOf(participant)); }

// JAX does not say whom it waits for, so a rank that is missing altogether is taken to be the one.
std::optional<std::string> Arbiter::OnBlocked(int rank, double seconds, double idle_seconds,
                                              double timeout_seconds) {
  if (seconds == 0 || verdict_) {
    Unblock(rank);
    return {};
  }
  Blocked& blocked = blocked_[rank];
  const bool is_stuck = idle_seconds >= kDeadlockSeconds;
  stuck_ += is_stuck - std::exchange(blocked.is_stuck, is_stuck);
  // Our own calls know whom they wait for, and have their own warning and deadline.
  if (!WaitsOf(rank).empty()) return {};

  // A rank that still works may be the one that the others wait for, as in a smaller mesh.
  if (!finished_.empty() && stuck_ + std::ssize(finished_) == size_ &&
      CanSuspect(Evidence::kDeparture)) {
    Suspect(Evidence::kDeparture, {LeftBefore({job_, finished_}, kProgram)});
  }

  const double limit = SilenceLimit(timeout_seconds);
  if (seconds < kQuietSeconds || (blocked.warned && seconds < limit)) return {};
  const Quiet& quiet = FindQuiet();
  if (seconds >= limit && quiet.longest_silence >= limit) {
    std::set<int> overdue = quiet.who.ranks;
    std::erase_if(overdue, [&](int other) { return silence_(other) < limit; });
    if (!overdue.empty()) OnVerdict({TimedOut({job_, overdue}, kProgram, timeout_seconds)});
  }
  if (quiet.who.ranks.empty() || std::exchange(blocked.warned, true)) return {};
  return DelayWarning(quiet.who, kProgram, kQuietSeconds, timeout_seconds);
}

const Arbiter::Quiet& Arbiter::FindQuiet() {
  if (quiet_ && now_ - quiet_->at < kScanSeconds) return *quiet_;
  std::set<int> ranks;
  double longest = 0;
  for (int rank = 0; rank < size_; ++rank) {
    const double silence = silence_(rank);
    if (silence < kQuietSeconds || finished_.contains(rank)) continue;
    ranks.insert(ranks.end(), rank);
    longest = std::max(longest, silence);
  }
  return quiet_.emplace(Quiet{{job_, std::move(ranks)}, now_, longest});
}

void Arbiter::Unblock(int rank) {
  if (const auto entry = blocked_.extract(rank)) stuck_ -= entry.mapped().is_stuck;
}

void Arbiter::OnTally(int rank, int peer, Tally tally) {
  if (auto unreceived = graph_.OnTally(rank, peer, std::move(tally))) {
    Suspect(Evidence::kDeparture, std::move(*unreceived));
  }
}

void Arbiter::OnLeave(int rank, std::map<u64, u64> calls_by_group) {
  departures_[rank] = std::move(calls_by_group);
  for (auto [each, end] = groups_by_rank_.equal_range(rank); each != end; ++each) {
    NoteDeparture(each->second, rank);
  }
  if (auto unreceived = graph_.OnLeave(rank)) Suspect(Evidence::kDeparture, std::move(*unreceived));
}

void Arbiter::OnFinish(int rank) {
  finished_.insert(rank);
  Unblock(rank);
}

void Arbiter::OnLoss(int rank, const std::string& how) {
  const Culprits who(job_, {rank});
  if (how.empty()) return OnVerdict({DiedBefore(who, Verdict::kOwnCall)});
  // Gloo can raise an error on a peer before the kernel has closed a dead rank's last socket.
  Suspect(Evidence::kFailure, {LeftBefore(who, Verdict::kOwnCall, how)});
}

void Arbiter::OnVerdict(Verdict verdict) {
  if (!verdict_) verdict_ = std::move(verdict);
}

std::vector<const Report*> Arbiter::WaitsOf(int rank) const {
  std::vector<const Report*> reports;
  for (auto wait = waits_.lower_bound({rank, kAnyDevice, 0});
       wait != waits_.end() && std::get<0>(wait->first) == rank; ++wait) {
    reports.push_back(&wait->second.report);
  }
  return reports;
}

std::vector<Participant> Arbiter::Awaited(const Report& report) const {
  if (report.peer) return {*report.peer};
  const auto has_arrived = [&](const Report* other) {
    return other->group == report.group && other->sequence >= report.sequence;
  };
  std::vector<Participant> absent;
  for (const int rank : groups_.at(report.group).ranks) {
    if (silence_(rank) >= kQuietSeconds || std::ranges::none_of(WaitsOf(rank), has_arrived)) {
      absent.push_back({rank, kAnyDevice});
    }
  }
  return absent;
}

// A rank that was stopped while it waited has left its report behind.
bool Arbiter::IsStale(const Report& report) const {
  return silence_(report.self.process) >
         std::clamp(report.timeout_seconds / 3, 0.35, kQuietSeconds);
}

// The calls of one group never wait for each other in a circle, unless a message has been lost.
// Gives the ranks of such a circle, if the waits lead from `report` to one.
std::set<int> Arbiter::FindRanksAroundACut(const Report& report) const {
  std::vector<const Report*> chain;
  const Report* wait = &report;
  for (std::set<const Report*> seen; seen.insert(wait).second;) {
    if (wait == nullptr || !wait->peer || wait->is_message() || IsStale(*wait)) return {};
    const Report& last = *chain.emplace_back(std::exchange(wait, nullptr));
    for (const Report* each : WaitsOf(last.peer->process)) {
      if (each->group != report.group) continue;
      // A device cannot begin a call while another of its process is held in an earlier one.
      if (each->self == last.peer || (!wait && each->sequence < last.sequence)) wait = each;
    }
  }
  std::set<int> ranks;
  for (auto each = std::ranges::find(chain, wait); each != chain.end(); ++each) {
    ranks.insert((*each)->self.process);
  }
  return ranks;
}

// Follows the waits from `report` to the ranks that wait for nobody.
std::set<int> Arbiter::FindLate(const Report& report) const {
  std::set<int> late, partly_late, nearest;
  std::set<ParticipantKey> visited;
  std::set<CallKey> expanded;  // All waits with no peer in one call lead to the same members.
  std::vector<Participant> queue = Awaited(report);
  for (const Participant& participant : queue) nearest.insert(participant.process);

  while (!queue.empty()) {
    const Participant participant = queue.back();
    queue.pop_back();
    if (!visited.insert(KeyOf(participant)).second) continue;
    std::vector<const Report*> waits = WaitsOf(participant.process);
    if (waits.empty() || IsStale(*waits.front())) {
      late.insert(participant.process);
      continue;
    }
    // A participant that is in no call may be held up by another of its process.
    const auto is_own = [&](const Report* wait) { return wait->self == participant; };
    if (std::ranges::any_of(waits, is_own)) {
      std::erase_if(waits, std::not_fn(is_own));
    } else {
      partly_late.insert(participant.process);
    }
    for (const Report* wait : waits) {
      if (!wait->peer && !expanded.insert({wait->group, wait->sequence}).second) continue;
      std::ranges::copy(Awaited(*wait), std::back_inserter(queue));
    }
  }
  return !late.empty() ? late : !partly_late.empty() ? partly_late : nearest;
}

std::set<int> Arbiter::QuietMembers(const Report& report) const {
  std::set<int> quiet;
  for (const int rank : groups_.at(report.group).ranks) {
    if (silence_(rank) >= kQuietSeconds) quiet.insert(rank);
  }
  return quiet;
}

// Members that all wait for a late one have no message in which to see that they differ, so every
// report is compared.
void Arbiter::CompareSignatures(const Report& report) {
  GroupState& group = groups_.at(report.group);
  if (report.sequence > group.sequence) {
    group.sequence = report.sequence;
    group.signature = report.signature;
  }
  const bool differs = report.symptom == Symptom::kMismatch ||
                       (report.sequence == group.sequence && report.signature != group.signature);
  if (!vote_ && !differs) return;
  if (!vote_) {
    vote_.emplace(Vote{report.name, now_ + kVoteSeconds});
    AddCallToVote(report);
  }

  // The sender of a message that did not match may be in another group's call. If it is in another
  // call of this group, it is only behind or ahead, and is blameless.
  const auto add_if_in_other_group = [&](const Report& sender) {
    const auto is_its_group = [&](CallKey call) { return call.first == sender.group; };
    if (std::ranges::none_of(vote_->calls, is_its_group)) AddCallToVote(sender);
  };
  if (vote_->senders.contains(KeyOf(report.self))) add_if_in_other_group(report);
  if (!vote_->calls.contains({report.group, report.sequence})) return;
  vote_->descriptions.try_emplace(KeyOf(report.self), report.description);
  if (report.symptom == Symptom::kMismatch && report.peer) {
    vote_->senders.insert(KeyOf(*report.peer));
    for (const Report* wait : WaitsOf(report.peer->process)) {
      if (wait->self == report.peer && !wait->is_message()) add_if_in_other_group(*wait);
    }
  }
}

void Arbiter::AddCallToVote(const Report& report) {
  vote_->calls.insert({report.group, report.sequence});
  vote_->expected = std::max(vote_->expected, groups_.at(report.group).size);
  for (const auto& [key, wait] : waits_) {
    if (wait.report.group != report.group || wait.report.sequence != report.sequence) continue;
    vote_->descriptions.try_emplace(KeyOf(wait.report.self), wait.report.description);
  }
}

void Arbiter::CountVotes() {
  if (vote_->descriptions.size() < vote_->expected && now_ < vote_->deadline) return;
  std::vector<Participant> members;
  std::vector<std::string> descriptions;
  for (const auto& [key, description] : vote_->descriptions) {
    members.push_back({key.first, key.second});
    descriptions.push_back(description);
  }
  OnVerdict({ExplainMismatch(job_, vote_->name, members, descriptions)});
}

void Arbiter::NoteDeparture(u64 group, int rank) {
  GroupState& state = groups_.at(group);
  const std::map<u64, u64>& made = departures_.at(rank);
  const u64 calls = made.contains(group) ? made.at(group) : 0;
  if (state.first_gone && state.first_gone->first <= calls) return;
  state.first_gone = {calls, rank};
  for (const int member : state.ranks) {
    for (const Report* wait : WaitsOf(member)) CheckDeparture(*wait);
  }
}

void Arbiter::CheckDeparture(const Report& report) {
  if (report.is_message()) return;  // A rank may leave once it has sent. The graph knows if it has.
  const auto& gone = groups_.at(report.group).first_gone;
  if (!gone || gone->first >= report.sequence) return;
  Suspect(Evidence::kDeparture, {LeftBefore({job_, {gone->second}}, report.name)});
}

// A group that refuses a call may try again, so that alone fails no job. But its programs have
// stopped at the error, and other groups must not wait for them until the timeout.
void Arbiter::CheckRefusals() {
  if (refusals_.empty()) return;
  for (const auto& [key, wait] : waits_) {
    const Report& report = wait.report;
    if (report.is_message()) continue;  // Its peer may yet send without another collective.
    if (!report.peer || report.follows_refusal || now_ - wait.since < kRetrySeconds) continue;
    if (const auto refusal = refusals_.find(KeyOf(*report.peer)); refusal != refusals_.end()) {
      return OnVerdict({report.name +
                        " waits for a participant whose program has stopped at this error:\n  " +
                        refusal->second});
    }
  }
}

void Arbiter::CheckWaitGraph() {
  if (verdict_ || suspicion_) return;
  if (auto stranded = graph_.FindStranded()) {
    return Suspect(Evidence::kDeparture, std::move(*stranded));
  }
  const auto collective_of = [&](int rank) -> const Report* {
    for (const Report* wait : WaitsOf(rank)) {
      if (wait->self.device == kWholeProcess && !wait->is_message()) return wait;
    }
    return nullptr;
  };
  if (auto cycle = graph_.FindCycle(now_, silence_, collective_of)) OnVerdict(std::move(*cycle));
}

bool Arbiter::CanSuspect(Evidence evidence) const {
  return !suspicion_ || suspicion_->evidence < evidence;
}

void Arbiter::Suspect(Evidence evidence, Verdict verdict) {
  if (!CanSuspect(evidence)) return;
  const double seconds = evidence == Evidence::kFailure ? kDeathSeconds : kCauseSeconds;
  suspicion_.emplace(Suspicion{evidence, std::move(verdict), now_ + seconds});
}

}  // namespace jaxcoll::fault
