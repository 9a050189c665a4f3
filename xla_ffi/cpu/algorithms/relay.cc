#include "cpu/algorithms/relay.h"

#include <array>
#include <cstring>
#include <utility>

namespace jaxcoll {
namespace {

constexpr int kMaxTerms = 4;

// Calls `visit(place in the output, offset in the message, bytes)`.
template <typename Visit>
void ForEachOutput(const Call& call, int members, Blocks blocks, Range range, Visit visit) {
  for (int i = 0; i < blocks.count; ++i) {
    const u64 block = (blocks.first + i) % members;
    ForEachPiece(call, range, [&](const Piece& piece) {
      visit(piece.leaf.output + block * piece.leaf.bytes + piece.in_leaf,
            i * range.bytes() + piece.in_range, piece.bytes);
    });
  }
}

}  // namespace

u64 Relay::partial_capacity() const {
  return PartialCapacity(call_, steps_.transport().capacity());
}

Status Relay::BeginHandshake() {
  std::byte* buffer;
  JAXCOLL_TRY(steps_.transport().Stage(&buffer));
  steps_.transport().Send(Neighbour(1), buffer, 0);
  handshake_due_ = true;
  return {};
}

Status Relay::AwaitHandshake() {
  if (!std::exchange(handshake_due_, false)) return {};
  return steps_.ReceiveOutput(call_, Neighbour(-1), 0, {0, 0});
}

// The first buffer waits for earlier calls at most. A later one may wait for a member in this call.
Status Relay::Stage(std::byte** buffer) {
  if (std::exchange(has_staged_, true)) JAXCOLL_TRY(AwaitHandshake());
  return steps_.transport().Stage(buffer);
}

Status Relay::Receive(int peer, u64 bytes, const std::byte** data) {
  JAXCOLL_TRY(AwaitHandshake());
  return steps_.transport().Receive(peer, bytes, data);
}

Status Relay::SendPartial(int peer, Partial own, Range range) {
  if (own.data == nullptr) JAXCOLL_TRY(Combine(std::array{steps_.rank()}, range, &own));
  steps_.transport().Send(peer, own.data + PartialBytes(call_, {own.begin, range.begin}),
                          PartialBytes(call_, range));
  return {};
}

Status Relay::Combine(std::span<const int> members, Range range, Partial* own) {
  std::byte* buffer;
  JAXCOLL_TRY(Stage(&buffer));
  return Reduce(members, range, std::exchange(*own, {buffer, range.begin}), buffer);
}

Status Relay::Finish(std::span<const int> members, Range range, Partial own) {
  return Reduce(members, range, own, nullptr);
}

Status Relay::Reduce(std::span<const int> members, Range range, Partial own, std::byte* partial) {
  const int self = steps_.rank(), count = static_cast<int>(members.size());
  const u64 bytes = PartialBytes(call_, range);
  const std::byte* values[kMaxTerms] = {};
  for (int i = 0; i < count; ++i) {
    if (members[i] != self) {
      JAXCOLL_TRY(Receive(members[i], bytes, &values[i]));
    } else if (own.data != nullptr) {
      values[i] = own.data + PartialBytes(call_, {own.begin, range.begin});
    }
  }

  const Op op = partial && call_.op == Op::kMean ? Op::kSum : call_.op;
  ForEachPieceOfPartial(call_, range, [&](const Piece& piece, u64 offset, bool wide) {
    const std::byte* sources[kMaxTerms];
    bool wide_sources[kMaxTerms];
    const std::byte* input = piece.leaf.input + block_ * piece.leaf.bytes + piece.in_leaf;
    for (int i = 0; i < count; ++i) {
      sources[i] = values[i] ? values[i] + offset : input;
      wide_sources[i] = wide && values[i];
    }
    steps_.kernels().reduce(
        {.dtype = piece.leaf.dtype,
         .op = op,
         .sources = sources,
         .count = count,
         .addends = steps_.size(),
         .bytes = piece.bytes,
         .output = partial ? partial + offset : piece.leaf.output + piece.in_leaf,
         .wide_sources = wide_sources,
         .wide_output = wide && partial});
  });

  for (const int member : members) {
    if (member != self) steps_.transport().Release(member);
  }
  return {};
}

Status Relay::SendOutput(std::span<const int> peers, Blocks blocks, Range range) {
  if (peers.empty()) return {};
  std::byte* buffer;
  JAXCOLL_TRY(Stage(&buffer));
  steps_.stores().Write(blocks.count * range.bytes(), [&](bool stream) {
    ForEachOutput(call_, steps_.size(), blocks, range, [&](std::byte* output, u64 at, u64 bytes) {
      steps_.kernels().copy(buffer + at, output, bytes, stream);
    });
  });
  for (const int peer : peers) steps_.transport().Send(peer, buffer, blocks.count * range.bytes());
  return {};
}

// Unlike Steps, these two write through the cache, because the output is read next.
Status Relay::ReceiveOutput(int peer, Blocks blocks, Range range) {
  const std::byte* data;
  JAXCOLL_TRY(Receive(peer, blocks.count * range.bytes(), &data));
  ForEachOutput(call_, steps_.size(), blocks, range, [&](std::byte* output, u64 at, u64 bytes) {
    std::memcpy(output, data + at, bytes);
  });
  steps_.transport().Release(peer);
  return {};
}

void Relay::PlaceInput(Range range) const {
  ForEachPiece(call_, range, [&](const Piece& piece) {
    std::memcpy(piece.leaf.output + steps_.rank() * piece.leaf.bytes + piece.in_leaf,
                piece.leaf.input + piece.in_leaf, piece.bytes);
  });
}

}  // namespace jaxcoll
