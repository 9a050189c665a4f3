// Finds the waits that can never end, and the messages that nobody will receive. The Arbiter feeds
// it what the ranks say in process mode.
//
// A wait counts only if the peer had sent nothing that the rank had not seen, by the tallies that
// both gave while they waited. Reports may be stale, but the first rank of a cycle to go on would
// need a signal that one of the others sent before its report, so there is no such rank.
#pragma once

#include <functional>

#include "fault/protocol.h"
#include "fault/standing.h"

namespace jaxcoll::fault {

class WaitGraph {
 public:
  // The collective that a rank waits in, or null.
  using CollectiveOf = std::function<const Report*(int rank)>;

  explicit WaitGraph(const Job& job) : job_(job) {}

  // These follow the messages of protocol.h. A result is a message that nobody will receive.
  std::optional<Verdict> OnTally(int rank, int peer, Tally tally);
  void OnCalls(int rank, u64 group, u64 calls);
  void OnStanding(int rank, Standing standing, double now);
  void OnResume(int rank) { waiting_.erase(rank); }
  std::optional<Verdict> OnLeave(int rank);

  // A receive whose sources have all left.
  std::optional<Verdict> FindStranded() const;

  // `silence` is as in Arbiter.
  std::optional<Verdict> FindCycle(double now, const std::function<double(int)>& silence,
                                   const CollectiveOf& collective_of) const;

 private:
  struct Waiting {
    Standing standing;
    double since;
    bool is_current;  // False from a new count until the standing that goes with it.
  };
  // What a rank needs in order to go on. It is stuck if any of the three cannot come.
  struct Needs {
    std::string call;
    std::vector<int> message_from = {};  // Any one of them. Those that have left are not listed.
    std::optional<int> room_at = {}, arrival_of = {};

    bool is_stuck() const { return !message_from.empty() || room_at || arrival_of; }
  };

  const Tally& TallyOf(int rank, int peer) const;
  bool IsQuiet(int from, int to) const;
  void Outdate(int rank);
  std::optional<Verdict> CheckUnreceived(int sender, int receiver) const;
  Needs NeedsOfMessage(int rank, const Standing& standing) const;
  std::optional<int> FindAbsent(const Report& report, const CollectiveOf& collective_of,
                                std::map<const Report*, std::optional<int>>& known) const;
  void KeepStuck(std::map<int, Needs>& needs) const;
  Verdict DescribeCycle(const std::map<int, Needs>& stuck) const;

  const Job& job_;
  std::map<std::pair<int, int>, Tally> tallies_;  // By rank and peer.
  std::map<std::pair<int, u64>, u64> calls_;      // Begun, by rank and group.
  std::map<int, Waiting> waiting_;
  std::map<int, std::set<int>> senders_;  // By receiver, those that have told of messages to it.
  std::set<int> departed_;
};

}  // namespace jaxcoll::fault
