#include "fault/wait_graph.h"

namespace jaxcoll::fault {
namespace {

// A rank must have shown that it is alive this long after its standing. Collectives have no
// tallies, so this is their time to read what was on its way.
constexpr double kSettleSeconds = 0.5;
constexpr size_t kMaxShownWaits = 16;

}  // namespace

std::optional<Verdict> WaitGraph::OnTally(int rank, int peer, Tally tally) {
  Outdate(rank);
  senders_[peer].insert(rank);
  senders_[rank].insert(peer);
  tallies_[{rank, peer}] = std::move(tally);
  return departed_.contains(peer) ? CheckUnreceived(rank, peer) : std::nullopt;
}

void WaitGraph::OnCalls(int rank, u64 group, u64 calls) {
  Outdate(rank);
  calls_[{rank, group}] = calls;
}

void WaitGraph::Outdate(int rank) {
  if (const auto found = waiting_.find(rank); found != waiting_.end()) {
    found->second.is_current = false;
  }
}

void WaitGraph::OnStanding(int rank, Standing standing, double now) {
  Waiting& waiting = waiting_.try_emplace(rank, Waiting{{}, now, true}).first->second;
  waiting.standing = std::move(standing);
  waiting.is_current = true;
}

std::optional<Verdict> WaitGraph::OnLeave(int rank) {
  departed_.insert(rank);
  waiting_.erase(rank);
  for (const int sender : senders_[rank]) {
    if (std::optional<Verdict> verdict = CheckUnreceived(sender, rank)) return verdict;
  }
  return {};
}

std::optional<Verdict> WaitGraph::CheckUnreceived(int sender, int receiver) const {
  const Tally &sent = TallyOf(sender, receiver), &received = TallyOf(receiver, sender);
  if (received.unreceived.empty() && sent.sent <= received.received) return {};
  // What has not even arrived is the end of what was sent.
  const std::string& how = received.unreceived.empty() ? sent.last_sent : received.unreceived;
  return Verdict{NameRank(job_, receiver) + " left the job without receiving the message that " +
                 (sender == receiver ? "it sent to itself" : NameRank(job_, sender) + " sent") +
                 " " + how + ". Give every send a recv with the same group, source and tag." +
                 Tag(Fault::kUnreceived, {receiver})};
}

const Tally& WaitGraph::TallyOf(int rank, int peer) const {
  static const Tally& none = *new Tally;
  const auto found = tallies_.find({rank, peer});
  return found == tallies_.end() ? none : found->second;
}

bool WaitGraph::IsQuiet(int from, int to) const {
  return TallyOf(from, to).signals_sent == TallyOf(to, from).signals_seen;
}

std::optional<Verdict> WaitGraph::FindStranded() const {
  if (departed_.empty()) return {};
  for (const auto& [rank, waiting] : waiting_) {
    const Standing& standing = waiting.standing;
    const auto cannot_send = [&, self = rank](int source) {
      return (source == self ? !standing.is_threaded : departed_.contains(source)) &&
             IsQuiet(source, self);
    };
    if (!waiting.is_current || !std::ranges::all_of(standing.sources, cannot_send)) continue;
    std::set<int> gone = standing.sources;
    gone.erase(rank);
    if (gone.empty()) continue;
    return Verdict{Culprits(job_, gone).names + " left the job without sending what " +
                   NameRank(job_, rank) + " waits for in " + standing.call +
                   ". If it failed, its own output says why. Otherwise, give every recv a send "
                   "with the same group and tag." +
                   Tag(Fault::kLeft, gone)};
  }
  return {};
}

WaitGraph::Needs WaitGraph::NeedsOfMessage(int rank, const Standing& standing) const {
  Needs needs{standing.call};
  if (std::ranges::all_of(standing.sources, [&](int source) { return IsQuiet(source, rank); })) {
    std::ranges::copy_if(standing.sources, std::back_inserter(needs.message_from),
                         [&](int source) { return !departed_.contains(source); });
  }
  if (const auto dest = standing.offered_to; dest && IsQuiet(rank, *dest) && IsQuiet(*dest, rank)) {
    needs.room_at = dest;
  }
  return needs;
}

// Follows the waits within one collective to a rank that has not begun it. A rank that is past the
// call has sent its part. `known` has the results so far, so that each wait is followed once.
std::optional<int> WaitGraph::FindAbsent(const Report& report, const CollectiveOf& collective_of,
                                         std::map<const Report*, std::optional<int>>& known) const {
  std::vector<const Report*> chain;
  std::optional<int> absent;
  for (const Report* at = &report; at->peer;) {
    // A wait that comes twice in this chain has no result yet, which is right for a circle.
    if (const auto [entry, is_new] = known.try_emplace(at); !is_new) {
      absent = entry->second;
      break;
    }
    chain.push_back(at);
    const int peer = at->peer->process;
    const auto begun = calls_.find({peer, report.group});
    if (begun == calls_.end() || begun->second < report.sequence) {
      absent = peer;
      break;
    }
    at = collective_of(peer);
    if (at == nullptr || at->group != report.group || at->sequence != report.sequence) break;
  }
  for (const Report* each : chain) known[each] = absent;
  return absent;
}

std::optional<Verdict> WaitGraph::FindCycle(double now, const std::function<double(int)>& silence,
                                            const CollectiveOf& collective_of) const {
  const auto is_settled = [&](int rank) {
    const auto found = waiting_.find(rank);
    return found != waiting_.end() && found->second.is_current &&
           !found->second.standing.is_threaded && silence(rank) < kQuietSeconds &&
           now - silence(rank) >= found->second.since + kSettleSeconds;
  };
  const CollectiveOf settled_collective_of = [&](int rank) {
    return is_settled(rank) ? collective_of(rank) : nullptr;
  };
  std::map<int, Needs> needs;
  std::map<const Report*, std::optional<int>> absent;
  for (const auto& [rank, waiting] : waiting_) {
    if (!is_settled(rank)) continue;
    if (!waiting.standing.call.empty()) {
      needs[rank] = NeedsOfMessage(rank, waiting.standing);
    } else if (const Report* report = collective_of(rank)) {
      needs[rank] = {.call = report->name,
                     .arrival_of = FindAbsent(*report, settled_collective_of, absent)};
    }
  }
  KeepStuck(needs);
  if (needs.empty()) return {};
  return DescribeCycle(needs);
}

// Drops each need that a rank which is not stuck could meet, until no more can be dropped.
void WaitGraph::KeepStuck(std::map<int, Needs>& needs) const {
  const auto can_go_on = [&](int rank) { return !needs.contains(rank); };
  // A rank whose send is stuck still makes room if its receive ends.
  const auto can_make_room = [&](int rank) {
    return can_go_on(rank) ||
           (waiting_.at(rank).standing.is_receiving && needs.at(rank).message_from.empty());
  };
  std::multimap<int, int> dependants;  // By the rank that they need.
  std::set<int> to_check;
  for (const auto& [rank, each] : needs) {
    to_check.insert(rank);
    for (const int source : each.message_from) dependants.emplace(source, rank);
    for (const std::optional<int>& other : {each.room_at, each.arrival_of}) {
      if (other) dependants.emplace(*other, rank);
    }
  }
  while (!to_check.empty()) {
    const int rank = to_check.extract(to_check.begin()).value();
    if (can_go_on(rank)) continue;
    Needs& each = needs.at(rank);
    const bool gets_message = std::ranges::any_of(each.message_from, can_go_on);
    if (gets_message) each.message_from.clear();
    if (each.room_at && can_make_room(*each.room_at)) each.room_at.reset();
    if (each.arrival_of && can_go_on(*each.arrival_of)) each.arrival_of.reset();
    if (!each.is_stuck()) {
      needs.erase(rank);
    } else if (!gets_message) {
      continue;
    }
    for (auto [entry, end] = dependants.equal_range(rank); entry != end; ++entry) {
      to_check.insert(entry->second);
    }
  }
}

Verdict WaitGraph::DescribeCycle(const std::map<int, Needs>& stuck) const {
  const auto awaited_by = [&](int rank) {
    const Needs& needs = stuck.at(rank);
    if (needs.message_from.empty()) return needs.room_at ? *needs.room_at : *needs.arrival_of;
    const bool skips_itself = needs.message_from.size() > 1 && needs.message_from[0] == rank;
    return needs.message_from[skips_itself];
  };
  int first = stuck.begin()->first;
  for (std::set<int> seen; seen.insert(first).second;) first = awaited_by(first);

  std::set<int> ranks;
  std::string path, lines;
  bool has_send = false;
  for (int rank = first; ranks.insert(rank).second; rank = awaited_by(rank)) {
    const Needs& needs = stuck.at(rank);
    has_send |= needs.message_from.empty() && needs.room_at;
    if (ranks.size() > kMaxShownWaits) continue;
    path += "rank " + std::to_string(rank) + " -> ";
    lines += "\n  " + NameRank(job_, rank) + " waits for rank " + std::to_string(awaited_by(rank)) +
             " in " + needs.call;
  }
  if (ranks.size() > kMaxShownWaits) {
    path += std::to_string(ranks.size() - kMaxShownWaits) + " more -> ";
  }
  return {"deadlock: a cycle of waits, " + path + "rank " + std::to_string(first) + "." + lines +
          "\nCheck the peers and tags, and the order of the calls. Ranks that swap data can use "
          "sendrecv." +
          (has_send ? " A send waits for its receive if the receiver holds too much that it has "
                      "not received (JAXCOLL_MESSAGE_BUFFER)."
                    : "") +
          Tag(Fault::kDeadlock, ranks)};
}

}  // namespace jaxcoll::fault
