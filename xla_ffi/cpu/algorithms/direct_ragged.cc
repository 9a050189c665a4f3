#include "cpu/algorithms/algorithms.h"
#include "cpu/algorithms/ragged_rows.h"
#include "cpu/kernels/outputs.h"

namespace jaxcoll {
namespace {

// What one member sends another is the same rows of every leaf, laid end to end. For each leaf in
// a chunk of that, this calls `visit(sender's input, receiver's output, offset in it, bytes)`.
template <typename Visit>
void ForEachRunOfRows(const Call& call, PeerRows rows, Range chunk, Visit visit) {
  u64 start = 0;
  for (auto whole = call.leaves.begin(); start < chunk.end; ++whole) {
    const Leaf leaf = WithRows(*whole, rows.sent, rows.received);
    const u64 begin = std::max(chunk.begin, start), end = std::min(chunk.end, start + leaf.bytes);
    if (begin < end) {
      visit(leaf.input + (begin - start), leaf.output + (begin - start), begin - chunk.begin,
            end - begin);
    }
    start += leaf.bytes;
  }
}

}  // namespace

// Everyone sends the rows in use straight to the member that they are for.
Status DirectRagged(Steps& steps, const Call& call) {
  const bool one_payload_for_all = call.kind == Kind::kAllgatherRagged;
  const bool stream = OutgrowsCache(call, steps.size());
  const u64 capacity = one_payload_for_all ? steps.shared_capacity() : steps.slice_capacity();
  const auto copy = steps.kernels().copy;
  Transport& transport = steps.transport();
  u64 row_bytes = 0, packed_chunks = 0;
  for (const Leaf& leaf : call.leaves) row_bytes += RowBytes(leaf);
  const auto chunks_of = [&](u64 rows) { return Chunks(rows * row_bytes, capacity); };

  const auto send = [&](int member, PeerRows rows, u64 index, std::byte** buffer) {
    const Range chunk = chunks_of(rows.sent.count)[index];
    if (member == steps.rank()) {
      return ForEachRunOfRows(call, rows, chunk, [&](auto input, auto output, u64, u64 bytes) {
        copy(output, input, bytes, stream);
      });
    }
    if (!one_payload_for_all || std::exchange(packed_chunks, index + 1) == index) {
      steps.stores().Write(chunk.bytes(), [&](bool stream_out) {
        ForEachRunOfRows(call, {rows.sent, {}}, chunk, [&](auto input, auto, u64 at, u64 bytes) {
          copy(*buffer + at, input, bytes, stream_out);
        });
      });
    }
    transport.Send(member, *buffer, chunk.bytes());
    if (!one_payload_for_all) *buffer += RoundUp(chunk.bytes(), kCacheLine);
  };
  const auto receive = [&](int peer, RowRun rows, u64 index) {
    const Range chunk = chunks_of(rows.count)[index];
    const std::byte* data;
    JAXCOLL_TRY(transport.Receive(peer, chunk.bytes(), &data));
    ForEachRunOfRows(call, {{}, rows}, chunk, [&](auto, auto output, u64 at, u64 bytes) {
      copy(output, data + at, bytes, stream);
    });
    transport.Release(peer);
    return Status();
  };
  return ExchangeInChunks(
      steps, call, [&](u64 rows) { return chunks_of(rows).count(); }, send, receive);
}

}  // namespace jaxcoll
