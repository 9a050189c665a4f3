// Ragged calls. The host has their lengths by now, so only the rows in use travel.
#include <numeric>

#include "core/call_builder.h"
#include "gpu/plan/planner.h"

namespace jaxcoll::nccl {

void Planner::PlanRows() {
  if (call_.lengths.empty()) {  // Only the scratch memory is asked for.
    if (call_.wire_bytes == 0) return;
    // Each member's message pads each leaf's codes, and its headers.
    const u64 padding = members_ * EncodedLeaves(call_).size() * (cuda::kVectorBytes + sizeof(u16));
    for (int way = 0; way < 2; ++way) Allocate(WholeMessageBytes(call_) + padding);
    return;
  }
  std::vector<PeerRows> rows(members_);
  FindRows(call_, self_, rows);
  PlanExactRows(rows);
  if (call_.wire_bytes > 0) PlanEncodedRows(rows);
  const u64 filled = rows.back().received.end();
  for (const Leaf& whole : call_.leaves) {
    const Leaf spare = WithRows(whole, {}, {filled, call_.output_rows - filled});
    round().unpack.Add({.from = 0, .to = AddressOf(spare.output), .bytes = spare.bytes});
  }
}

void Planner::PlanPeerTransfer(u32 peer, Address from, Address to, u64 bytes) {
  if (bytes == 0) return;
  round().exchange.push_back(
      {.kind = call_.kind, .from = from, .to = to, .bytes = bytes, .peer = static_cast<int>(peer)});
}

// NCCL reads and writes them where they lie.
void Planner::PlanExactRows(std::span<const PeerRows> rows) {
  for (const Leaf& whole : ExactPart(call_).leaves) {
    for (u32 member = 0; member < members_; ++member) {
      const Leaf sent = WithRows(whole, rows[member].sent, {});
      const Leaf received = WithRows(whole, {}, rows[member].received);
      const Address from = AddressOf(sent.input), to = AddressOf(received.output);
      if (member == self_) {
        round().pack.Add({.from = from, .to = to, .bytes = sent.bytes});
      } else {
        PlanPeerTransfer(member, from, 0, sent.bytes);
        PlanPeerTransfer(member, 0, to, received.bytes);
      }
    }
  }
}

// As on the CPU, the rows for one member are encoded as a call of their own, this member's too.
void Planner::PlanEncodedRows(std::span<const PeerRows> rows) {
  CallBuilder builder;
  const auto part = [&](RowRun input, RowRun output) -> const Call& {  // Valid until the next.
    builder.Start(call_.kind, call_.op, call_.tag, {});
    for (const Leaf& leaf : EncodedLeaves(call_)) builder.Add(WithRows(leaf, input, output));
    return builder.Finish();
  };
  std::vector<u64> sent, received;
  for (const PeerRows& each : rows) {
    sent.push_back(WholeMessageBytes(part(each.sent, {})));
    received.push_back(WholeMessageBytes(part({}, each.received)));
  }
  Address out = Allocate(std::reduce(sent.begin(), sent.end()));
  Address in = Allocate(std::reduce(received.begin(), received.end()));
  for (u32 member = 0; member < members_; ++member) {
    const bool is_own = member == self_;
    PlanWholeMessage(part(rows[member].sent, {}), out, /*encodes=*/true);
    PlanWholeMessage(part({}, rows[member].received), is_own ? out : in, /*encodes=*/false);
    if (!is_own) {
      PlanPeerTransfer(member, out, 0, sent[member]);
      PlanPeerTransfer(member, 0, in, received[member]);
    }
    out += sent[member];
    in += received[member];
  }
}

}  // namespace jaxcoll::nccl
