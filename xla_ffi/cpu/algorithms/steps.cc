#include "cpu/algorithms/steps.h"

#include <numeric>

#include "cpu/algorithms/in_place.h"
#include "cpu/kernels/outputs.h"

namespace jaxcoll {

Steps::Steps(Transport& transport, const Kernels& kernels, AlgorithmFamily family)
    : transport_(transport),
      kernels_(kernels),
      family_(family),
      received_(size()),
      sources_(size()) {
  std::vector<int> everyone(size());
  std::iota(everyone.begin(), everyone.end(), 0);
  Restrict(everyone);
}

void Steps::Restrict(std::span<const int> members) {
  const auto [own, next] = std::ranges::equal_range(members, rank());
  peers_.assign(next, members.end());
  peers_.insert(peers_.end(), members.begin(), own);
  includes_self_ = own != next;
  slices_ = includes_self_ ? static_cast<int>(members.size()) : size();
}

// Plain stores are faster where the lines are in the cache: in place, because the input has just
// been read, and in fresh memory, because the kernel has just cleared the page. Those who receive a
// broadcast do not read their input.
bool Steps::Streams(const Call& call, const Leaf& leaf) const {
  const bool was_read = IsInPlace(leaf) && call.kind != Kind::kBroadcast;
  return !outputs_are_fresh_ && !was_read && OutgrowsCache(call, size());
}

void Steps::CopyInput(const Call& call, int block, Range range, std::byte* buffer,
                      bool stream) const {
  ForEachPiece(call, range, [&](const Piece& piece) {
    kernels_.copy(buffer + piece.in_range, InputOf(piece, block), piece.bytes, stream);
  });
}

void Steps::Pack(const Call& call, int block, Range range, std::byte* buffer) {
  stores_.Write(range.bytes(), [&](bool stream) { CopyInput(call, block, range, buffer, stream); });
}

const std::byte* Steps::Message(const Call& call, int block, Range range, std::byte* buffer) {
  const std::byte* in_place = nullptr;
  if (sends_inputs_) {
    ForEachPiece(call, range, [&](const Piece& piece) {
      if (piece.bytes == range.bytes() && !IsInPlace(piece.leaf)) in_place = InputOf(piece, block);
    });
  }
  if (in_place != nullptr) return in_place;
  Pack(call, block, range, buffer);
  return buffer;
}

void Steps::Unpack(const Call& call, int block, Range range, const std::byte* buffer) const {
  ForEachPiece(call, range, [&](const Piece& piece) {
    kernels_.copy(OutputOf(piece, block), buffer + piece.in_range, piece.bytes,
                  Streams(call, piece.leaf));
  });
}

void Steps::CopyInputToOutput(const Call& call, int from_block, int to_block, Range range) const {
  ForEachPiece(call, range, [&](const Piece& piece) {
    if (IsInPlace(piece.leaf) && from_block == to_block) return;
    kernels_.copy(OutputOf(piece, to_block), InputOf(piece, from_block), piece.bytes,
                  Streams(call, piece.leaf));
  });
}

Status Steps::SendToPeers(const std::byte* data, u64 bytes) {
  return ForEachPeer([&](int peer) {
    transport_.Send(peer, data, bytes);
    return Status();
  });
}

// The message that this core has just read is in its cache. A staging buffer would first have to
// be taken back from the core that read it last.
Status Steps::SendBack(const Call& call, int peer, int block, Range chunk) {
  std::byte* buffer = const_cast<std::byte*>(received_[peer]);
  CopyInput(call, block, chunk, buffer, /*stream=*/false);
  transport_.SendBack(peer, buffer, chunk.bytes());
  return {};
}

Status Steps::ShareInput(const Call& call, Range chunk) {
  if (size() == 1) return {};
  std::byte* buffer;
  JAXCOLL_TRY(transport_.Stage(&buffer));
  return SendToPeers(Message(call, 0, chunk, buffer), chunk.bytes());
}

Status Steps::ScatterBlocks(const Call& call, Range chunk) {
  if (sends_back_ && chunk.begin >= 2 * slice_capacity()) {
    return ForEachPeer([&](int peer) { return SendBack(call, peer, peer, chunk); });
  }
  return ScatterInput(call, [&](int peer) { return std::pair(peer, chunk); });
}

Status Steps::Combine(const Call& call, int block, Range range, Run run, bool keep,
                      std::byte* copy) {
  const int self = rank(), step = run.first <= run.last ? 1 : -1;
  const int count = (run.last - run.first) * step + 1;
  const auto is_in_run = [&](int peer) { return (peer - run.first) * (run.last - peer) >= 0; };
  JAXCOLL_TRY(ForEachPeer([&](int peer) {
    return is_in_run(peer) ? transport_.Receive(peer, range.bytes(), &received_[peer]) : Status();
  }));

  ForEachPiece(call, range, [&](const Piece& piece) {
    for (int i = 0, member = run.first; i < count; ++i, member += step) {
      sources_[i] = member == self ? InputOf(piece, block) : received_[member] + piece.in_range;
    }
    const bool stream_copy = copy != nullptr && stores_.Streams(range.bytes());
    kernels_.reduce({.dtype = piece.leaf.dtype,
                     .op = call.op,
                     .sources = sources_.data(),
                     .count = count,
                     .bytes = piece.bytes,
                     .output = keep ? OutputOf(piece, 0) : copy + piece.in_range,
                     .copy = keep && copy != nullptr ? copy + piece.in_range : nullptr,
                     .stream_output = keep ? Streams(call, piece.leaf) : stream_copy,
                     .stream_copy = keep && stream_copy});
  });

  return ForEachPeer([&](int peer) {
    if (is_in_run(peer)) transport_.Release(peer);
    return Status();
  });
}

Status Steps::ReduceFromPeers(const Call& call, int block, Range range, bool share) {
  std::byte* shared = nullptr;
  if (share) JAXCOLL_TRY(transport_.Stage(&shared));
  JAXCOLL_TRY(Combine(call, block, range, {0, size() - 1}, /*keep=*/true, shared));
  return share ? SendToPeers(shared, range.bytes()) : Status();
}

Status Steps::ReceiveOutput(const Call& call, int peer, int block, Range range) {
  JAXCOLL_TRY(transport_.Receive(peer, range.bytes(), &received_[peer]));
  Unpack(call, block, range, received_[peer]);
  transport_.Release(peer);
  return {};
}

}  // namespace jaxcoll
