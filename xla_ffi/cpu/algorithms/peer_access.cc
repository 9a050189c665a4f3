#include "cpu/algorithms/peer_access.h"

#include <cstring>

#include "cpu/algorithms/in_place.h"
#include "cpu/kernels/outputs.h"

namespace jaxcoll {
namespace {

// A result is handed round while it is still in the L1 cache.
constexpr u64 kSharedTile = 16 << 10;

}  // namespace

bool PeerAccess::Suits(const Call& call) {
  // The kinds after these are ragged, or are only made between processes.
  return call.bytes >= 16 << 10 && call.wire_bytes == 0 && call.kind <= Kind::kPermute &&
         !HasLeafInPlace(call);
}

u64 PeerAccess::Run() {
  const Call& call = *calls_[self_];
  const u64 members = calls_.size();
  const KindTraits& traits = Traits(call.kind);
  const int own_block = traits.block_per_member_in ? self_ : 0;

  if (call.kind == Kind::kAllreduce) {
    const Range slice = Slice({0, call.bytes}, self_, members);
    for (u64 begin = slice.begin; begin < slice.end; begin += kSharedTile) {
      Reduce(0, {begin, std::min(begin + kSharedTile, slice.end)}, /*share=*/true);
    }
    return 2 * (members - 1) * slice.bytes();
  }
  if (traits.routed) {
    const int source = call.sources[self_];
    Fetch(source, 0, 0);
    return source == kNoSource || source == self_ ? 0 : call.bytes;
  }
  if (traits.reduces) {
    Reduce(own_block, {0, call.bytes}, /*share=*/false);
  } else {
    for (u64 member = 0; member < members; ++member) Fetch(member, own_block, member);
  }
  return (members - 1) * call.bytes;
}

void PeerAccess::Fetch(int member, int from_block, int to_block) {
  const Call& call = *calls_[self_];
  const bool stream = OutgrowsCache(call, calls_.size());
  for (size_t i = 0; i < call.leaves.size(); ++i) {
    const u64 bytes = call.leaves[i].bytes;
    if (bytes == 0) continue;
    std::byte* output = call.leaves[i].output + to_block * bytes;
    if (member == kNoSource) {
      std::memset(output, 0, bytes);
    } else {
      kernels_.copy(output, calls_[member]->leaves[i].input + from_block * bytes, bytes, stream);
    }
  }
}

void PeerAccess::Reduce(int block, Range range, bool share) {
  const Call& call = *calls_[self_];
  const int members = static_cast<int>(calls_.size());
  const bool stream = OutgrowsCache(call, members);
  ForEachPiece(call, range, [&](const Piece& piece) {
    const auto leaf_of = [&](int member) -> const Leaf& {
      return calls_[member % members]->leaves[&piece.leaf - call.leaves.data()];
    };
    for (int member = 0; member < members; ++member) {
      sources_[member] = leaf_of(member).input + block * piece.leaf.bytes + piece.in_leaf;
    }
    std::byte* result = piece.leaf.output + piece.in_leaf;
    kernels_.reduce({.dtype = piece.leaf.dtype,
                     .op = call.op,
                     .sources = sources_.data(),
                     .count = members,
                     .bytes = piece.bytes,
                     .output = result,
                     .copy = share ? leaf_of(self_ + 1).output + piece.in_leaf : nullptr,
                     .stream_output = stream && (!share || members == 2),  // Else it is read next.
                     .stream_copy = stream,
                     .prefetch_sources = ReadsFromMemory(call, members)});
    for (int step = 2; share && step < members; ++step) {
      kernels_.copy(leaf_of(self_ + step).output + piece.in_leaf, result, piece.bytes, stream);
    }
  });
}

}  // namespace jaxcoll
