#include "core/call_builder.h"
#include "cpu/algorithms/algorithms.h"
#include "cpu/algorithms/compressed_steps.h"
#include "cpu/algorithms/ragged_rows.h"

namespace jaxcoll {

// DirectRagged for the encoded leaves. Each row starts a block, so the rows that one member sends
// another are encoded as a call of their own, and a row that is not in use is never read.
Status CompressedRagged(Steps& steps, const Call& whole) {
  Call call = whole;
  call.leaves = EncodedLeaves(whole);
  const u64 capacity = steps.slice_capacity();

  CallBuilder builder;
  const auto wire_of = [&](RowRun input, RowRun output) {  // Valid until the next.
    builder.Start(call.kind, call.op, call.tag, {});
    for (const Leaf& leaf : call.leaves) builder.Add(WithRows(leaf, input, output));
    return CompressedSteps(steps, builder.Finish());
  };
  JAXCOLL_TRY(wire_of({}, {}).CheckRoom(capacity));

  const auto count_chunks = [&](u64 rows) { return wire_of({0, rows}, {}).Cut(capacity).count(); };
  const auto send = [&](int member, PeerRows rows, u64 index, std::byte** message) {
    const bool is_own = member == steps.rank();
    const CompressedSteps wire = wire_of(rows.sent, is_own ? rows.received : RowRun{});
    const Range chunk = wire.Cut(capacity)[index];
    wire.Encode(0, chunk, *message);
    if (is_own) return wire.Decode(0, chunk, *message);
    steps.transport().Send(member, *message, wire.Bytes(chunk));
    *message += wire.Bytes(chunk);
  };
  const auto receive = [&](int peer, RowRun rows, u64 index) {
    const CompressedSteps wire = wire_of({}, rows);
    return wire.ReceiveAndDecode(peer, 0, wire.Cut(capacity)[index]);
  };
  return ExchangeInChunks(steps, call, count_chunks, send, receive);
}

}  // namespace jaxcoll
