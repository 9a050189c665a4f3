#include "cpu/algorithms/pair.h"

#include <array>

#include "cpu/algorithms/algorithms.h"
#include "cpu/algorithms/in_place.h"
#include "cpu/algorithms/ragged_rows.h"
#include "cpu/kernels/outputs.h"

namespace jaxcoll {
namespace {

// Longer chunks would push the input and the output out of the L2 cache.
constexpr u64 kMaxPairChunk = 32 << 10;
// Where those do not fit anyway, fewer waits gain more.
constexpr u64 kMaxChunkFromMemory = 64 << 10;
// Each member has this many chunks on their way.
constexpr u64 kAhead = 2;

// The piece that fills a range, unless several leaves share it.
std::optional<Piece> OnlyPiece(const Call& call, Range range) {
  std::optional<Piece> only;
  ForEachPiece(call, range, [&](const Piece& piece) {
    if (piece.bytes == range.bytes()) only.emplace(piece);
  });
  return only;
}

// Both members send and receive. From the third chunk on, one loop reads a message and writes the
// reply over it. Each line then changes cores once, and loads from memory overlap with stores to
// it.
class Exchange {
 public:
  Exchange(Steps& steps, const Call& call)
      : steps_(steps),
        call_(call),
        traits_(Traits(call.kind)),
        self_(steps.rank()),
        peer_(1 - self_),
        prefetch_(ReadsFromMemory(call, 2)) {}

  Status Run() {
    const Chunks chunks =
        Chunks::InQuarters(call_.bytes, prefetch_ ? kMaxChunkFromMemory : kMaxPairChunk);
    const u64 count = chunks.count();
    for (u64 i = 0; i < std::min(count, kAhead); ++i) JAXCOLL_TRY(Send(chunks[i]));
    for (u64 i = 0; i < std::min(count, kAhead); ++i) CopyOwnBlock(chunks[i]);
    for (u64 i = 0; i < count; ++i) {
      JAXCOLL_TRY(i + kAhead < count ? Reply(chunks[i], chunks[i + kAhead]) : Receive(chunks[i]));
    }
    return {};
  }

 private:
  int InputBlock(int member) const { return traits_.block_per_member_in ? member : 0; }
  int OutputBlock(int member) const { return traits_.block_per_member_out ? member : 0; }

  Status Send(Range chunk) {
    std::byte* buffer;
    JAXCOLL_TRY(steps_.transport().Stage(&buffer));
    steps_.Pack(call_, InputBlock(peer_), chunk, buffer);
    steps_.transport().Send(peer_, buffer, chunk.bytes());
    return {};
  }

  void CopyOwnBlock(Range chunk) const {
    if (traits_.block_per_member_out) {
      steps_.CopyInputToOutput(call_, InputBlock(self_), self_, chunk);
    }
  }

  Status Receive(Range chunk) {
    return traits_.reduces
               ? steps_.ReduceFromPeers(call_, InputBlock(self_), chunk, /*share=*/false)
               : steps_.ReceiveOutput(call_, peer_, OutputBlock(peer_), chunk);
  }

  // Receives one chunk, and sends the `next` in its place.
  Status Reply(Range chunk, Range next) {
    const std::optional<Piece> in = OnlyPiece(call_, chunk), out = OnlyPiece(call_, next);
    if (!in || !out || in->bytes != out->bytes) {
      JAXCOLL_TRY(Receive(chunk));
      JAXCOLL_TRY(steps_.SendBack(call_, peer_, InputBlock(peer_), next));
      CopyOwnBlock(next);
      return {};
    }
    Transport& transport = steps_.transport();
    const std::byte* message;
    JAXCOLL_TRY(transport.Receive(peer_, chunk.bytes(), &message));
    ReadAndRefill(const_cast<std::byte*>(message), *in, *out);
    transport.Release(peer_);
    transport.SendBack(peer_, message, next.bytes());
    return {};
  }

  void ReadAndRefill(std::byte* message, const Piece& in, const Piece& out) const {
    const bool stream = steps_.Streams(call_, in.leaf);
    const std::byte* reply = InputOf(out, InputBlock(peer_));
    if (traits_.reduces) {
      const std::byte* sources[2];
      sources[self_] = InputOf(in, InputBlock(self_));
      sources[peer_] = message;
      return steps_.kernels().reduce({.dtype = in.leaf.dtype,
                                      .op = call_.op,
                                      .sources = sources,
                                      .count = 2,
                                      .bytes = in.bytes,
                                      .output = OutputOf(in, 0),
                                      .stream_output = stream,
                                      .refill = message,
                                      .refill_from = reply,
                                      // Otherwise it was a reply two chunks ago.
                                      .prefetch_sources = prefetch_ && traits_.block_per_member_in,
                                      .prefetch_refill = prefetch_});
    }
    const bool copies_own = traits_.block_per_member_out && !IsInPlace(out.leaf);
    steps_.kernels().swap({.message = message,
                           .output = OutputOf(in, OutputBlock(peer_)),
                           .reply = reply,
                           .bytes = in.bytes,
                           .stream = stream,
                           .also_to = copies_own ? OutputOf(out, self_) : nullptr,
                           .also_from = copies_own ? InputOf(out, InputBlock(self_)) : nullptr,
                           .prefetch = prefetch_});
  }

  Steps& steps_;
  const Call& call_;
  const KindTraits& traits_;
  const int self_, peer_;
  const bool prefetch_;
};

// A call on the first `bytes` of each of the leaf's blocks.
Call CallOn(const Leaf& leaf, Kind kind, u64 bytes, std::span<const i32> sources = {}) {
  return {.kind = kind,
          .op = Op::kSum,
          .leaves = {&leaf, 1},
          .bytes = bytes,
          .place = {},
          .sources = sources};
}

// Each member gets the bytes from its entry in `sources`.
Status RunRoute(Algorithm algorithm, Steps& steps, std::array<i32, 2> sources,
                const std::byte* from, std::byte* to, u64 bytes) {
  const Leaf leaf = {DType::kU8, {}, from, to, bytes, 0};
  return algorithm(steps, CallOn(leaf, Kind::kPermute, bytes, sources));
}

// Gathers the first `bytes` of both members' inputs, the second's `stride` after the first's.
Status GatherStarts(Steps& steps, const std::byte* from, std::byte* to, u64 stride, u64 bytes) {
  const Leaf leaf = {DType::kU8, {}, from, to, stride, 0};
  return RunPair(steps, CallOn(leaf, Kind::kAllgather, bytes));
}

// Leaf by leaf, the two swap as many rows as both send. The rest then goes one way.
Status ExchangeRows(Steps& steps, const Call& call) {
  const int self = steps.rank(), peer = 1 - self;
  PeerRows rows[2];
  FindRows(call, self, rows);
  const auto [sent, received] = rows[peer];
  const bool sends_more = sent.count > received.count;
  const bool gathers = call.kind == Kind::kAllgatherRagged;
  const i32 root = sends_more ? self : peer;
  for (const Leaf& leaf : call.leaves) {
    const u64 row = RowBytes(leaf), both = std::min(sent.count, received.count) * row;
    const std::byte* from = leaf.input + sent.first * row;
    std::byte* to = leaf.output + received.first * row;
    const u64 kept = gathers ? both : 0;  // An allgather copies its own rows as it sends them.
    JAXCOLL_TRY(gathers ? GatherStarts(steps, from, leaf.output, rows[0].received.count * row, both)
                        : RunRoute(RunPair, steps, {1, 0}, from, to, both));
    if (const u64 rest = std::max(sent.count, received.count) * row - both) {
      // A root in place writes nothing.
      std::byte* bytes = sends_more ? const_cast<std::byte*>(from) + both : to + both;
      JAXCOLL_TRY(RunRoute(DirectRoute, steps, {root, root}, bytes, bytes, rest));
    }
    const Leaf own = WithRows(leaf, rows[self].sent, rows[self].received);
    steps.kernels().copy(own.output + kept, own.input + kept, own.bytes - kept,
                         steps.Streams(call, leaf));
  }
  ClearSpareRows(call, rows);
  return {};
}

}  // namespace

bool SuitsPair(const Call& call) {
  if (call.wire_bytes > 0) return false;
  // Each leaf costs a wait of its own.
  if (Traits(call.kind).ragged) return call.bytes > call.leaves.size() * (16 << 10);
  if (call.kind == Kind::kPermute) return call.sources[0] == 1 && call.sources[1] == 0;
  return call.kind <= Kind::kAlltoall;
}

Status RunPair(Steps& steps, const Call& call) {
  return Traits(call.kind).ragged ? ExchangeRows(steps, call) : Exchange(steps, call).Run();
}

}  // namespace jaxcoll
