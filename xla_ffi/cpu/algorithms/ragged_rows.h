// The order in which a ragged call moves its rows.
#pragma once

#include <cstring>

#include "core/ragged.h"
#include "cpu/algorithms/steps.h"

namespace jaxcoll {

// Fills the outputs with zeros after the last row that arrives.
inline void ClearSpareRows(const Call& call, std::span<const PeerRows> rows) {
  const u64 filled = rows.back().received.end();
  for (const Leaf& whole : call.leaves) {
    const Leaf spare = WithRows(whole, {}, {filled, call.output_rows - filled});
    if (spare.bytes > 0) std::memset(spare.output, 0, spare.bytes);
  }
}

// The rows for one member travel in `count_chunks(rows)` messages, at least one, so a member that
// is sent little costs little. `send(member, its PeerRows, chunk's index, &place in the buffer)` is
// also called for this member, last. `receive(peer, RowRun, chunk's index)` runs one chunk behind.
template <typename CountChunks, typename Send, typename Receive>
Status ExchangeInChunks(Steps& steps, const Call& call, CountChunks count_chunks, Send send,
                        Receive receive) {
  using Unfinished = RaggedState::Unfinished;
  const int self = steps.rank();
  std::vector<PeerRows>& rows = steps.ragged().rows;
  std::vector<Unfinished>& outgoing = steps.ragged().outgoing;
  std::vector<Unfinished>& incoming = steps.ragged().incoming;
  FindRows(call, self, rows);
  outgoing.clear();
  incoming.clear();
  JAXCOLL_TRY(steps.ForEachPeer([&](int peer) {
    outgoing.push_back({peer, count_chunks(rows[peer].sent.count)});
    incoming.push_back({peer, count_chunks(rows[peer].received.count)});
    return Status();
  }));
  if (steps.includes_self()) outgoing.push_back({self, count_chunks(rows[self].sent.count)});

  for (u64 tick = 0; !outgoing.empty() || !incoming.empty(); ++tick) {
    std::byte* buffer = nullptr;
    if (!outgoing.empty()) JAXCOLL_TRY(steps.transport().Stage(&buffer));
    for (const Unfinished each : outgoing) send(each.member, rows[each.member], tick, &buffer);
    std::erase_if(outgoing, [&](Unfinished each) { return each.chunks == tick + 1; });
    if (tick == 0) continue;
    for (const Unfinished each : incoming) {
      JAXCOLL_TRY(receive(each.member, rows[each.member].received, tick - 1));
    }
    std::erase_if(incoming, [&](Unfinished each) { return each.chunks == tick; });
  }

  if (steps.includes_self()) ClearSpareRows(call, rows);
  return {};
}

}  // namespace jaxcoll
