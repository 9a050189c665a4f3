// Decides who is at fault, from the reports of all ranks. It does no I/O and reads no clock.
//
// A rank sees only the peer that it waits for, which may be waiting itself, or may have ended
// because of another's fault. So the ranks report what they see, and the first verdict is the
// error of all of them. All ranks may report at once, so no report may cost a look at every rank.
#pragma once

#include <functional>
#include <map>
#include <tuple>

#include "fault/protocol.h"
#include "fault/wait_graph.h"

namespace jaxcoll::fault {

// Stands for the call in errors about a wait that is in JAX's code, and not in ours.
inline constexpr char kProgram[] = "this program";

// The verdict on `report`, a symptom or a timeout, once `ranks` are known to have caused it.
Verdict Blame(const Job& job, const Report& report, const std::set<int>& ranks);

class Arbiter {
 public:
  // `silence` gives the seconds since a rank's last heartbeat.
  Arbiter(Job job, int size, std::function<double(int rank)> silence)
      : job_(std::move(job)), size_(size), silence_(std::move(silence)) {}
  Arbiter(const Arbiter&) = delete;

  const std::optional<Verdict>& verdict() const { return verdict_; }

  bool is_deciding() const { return !verdict_ && (suspicion_ || vote_); }

  bool knows(u64 group) const { return groups_.contains(group); }

  // Moves the time on, and gives any verdict that was waiting for a deadline.
  void Tick(double now);

  // These follow the messages of protocol.h. Those with a result give a warning for that rank.
  void OnGroup(u64 group, u64 size, const std::set<int>& ranks);
  std::optional<std::string> OnReport(Report report);
  void OnResume(Participant participant, u64 group);
  void OnRetry(Participant participant);
  std::optional<std::string> OnBlocked(int rank, double seconds, double idle_seconds,
                                       double timeout_seconds);
  void OnTally(int rank, int peer, Tally tally);
  void OnCalls(int rank, u64 group, u64 calls) { graph_.OnCalls(rank, group, calls); }
  void OnStanding(int rank, Standing standing) {
    graph_.OnStanding(rank, std::move(standing), now_);
  }
  void OnLeave(int rank, std::map<u64, u64> calls_by_group);
  void OnFinish(int rank);
  void OnLoss(int rank, const std::string& how);  // `how` is empty if it died.
  void OnVerdict(Verdict verdict);

 private:
  using ParticipantKey = std::pair<i32, i32>;  // Process and device.
  using CallKey = std::pair<u64, u64>;         // Group and sequence.

  struct GroupState {
    u64 size = 0;
    std::vector<int> ranks;           // Sorted.
    u64 sequence = 0, signature = 0;  // Of the newest call that a member has reported.
    // Of the members that have left, the fewest calls that one has made here, and its rank.
    std::optional<std::pair<u64, int>> first_gone = {};
  };
  struct Wait {
    Report report;
    double since;
  };
  struct Blocked {
    bool is_stuck = false, warned = false;
  };
  // The unfinished ranks that send no heartbeats, as of `at`.
  struct Quiet {
    Culprits who;
    double at, longest_silence;
  };
  // The searches for late ranks that warnings have caused since `since`, and the last one's result.
  struct Searches {
    double since = 0;
    int count = 0;
    CallKey call = {};
    std::optional<Culprits> late = {};
  };
  // A verdict that may be the effect of a fault that has yet to be reported. Each kind of evidence
  // can be caused by those after it, and all by a death.
  enum class Evidence { kTransportError, kDeparture, kFailure };
  struct Suspicion {
    Evidence evidence;
    Verdict verdict;
    double deadline;
  };
  // The members' versions of a call that differs, from which the majority is taken.
  struct Vote {
    std::string name;
    double deadline;
    std::set<CallKey> calls = {};           // Several, if members disagree about the group.
    std::set<ParticipantKey> senders = {};  // Of the messages that did not match.
    std::map<ParticipantKey, std::string> descriptions = {};
    u64 expected = 0;
  };

  std::vector<const Report*> WaitsOf(int rank) const;
  std::vector<Participant> Awaited(const Report& report) const;
  std::set<int> FindLate(const Report& report) const;
  std::string Warn(const Report& report);
  const Quiet& FindQuiet();
  void Unblock(int rank);
  std::set<int> FindRanksAroundACut(const Report& report) const;
  bool IsStale(const Report& report) const;
  std::set<int> QuietMembers(const Report& report) const;
  void CompareSignatures(const Report& report);
  void AddCallToVote(const Report& report);
  void CountVotes();
  void NoteDeparture(u64 group, int rank);
  void CheckDeparture(const Report& report);
  void CheckRefusals();
  void CheckWaitGraph();
  bool CanSuspect(Evidence evidence) const;
  void Suspect(Evidence evidence, Verdict verdict);

  const Job job_;
  const int size_;
  const std::function<double(int)> silence_;
  double now_ = 0, waits_checked_at_ = 0;
  WaitGraph graph_{job_};
  std::map<u64, GroupState> groups_;
  std::multimap<int, u64> groups_by_rank_;
  std::map<std::tuple<i32, i32, u64>, Wait> waits_;  // By process, device and group.
  std::map<ParticipantKey, std::string> refusals_;
  std::map<int, std::map<u64, u64>> departures_;  // The calls made, by rank and group.
  std::map<int, Blocked> blocked_;
  int stuck_ = 0;  // How many of those are.
  std::set<int> finished_;
  std::optional<Quiet> quiet_;
  Searches searches_;
  std::optional<Suspicion> suspicion_;
  std::optional<Vote> vote_;
  std::optional<Verdict> verdict_;
};

}  // namespace jaxcoll::fault
