// The verbs that algorithms are written in: each moves or combines one range of the bucket.
#pragma once

#include <atomic>
#include <optional>
#include <vector>

#include "core/algorithm_family.h"
#include "core/call.h"
#include "core/ragged.h"
#include "cpu/algorithms/transport.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/staging_stores.h"

namespace jaxcoll {

// For `jaxcoll bench --tune`. Every rank sets it between the same two calls.
inline std::atomic<std::optional<AlgorithmFamily>> family_on_trial;

inline const std::byte* InputOf(const Piece& piece, int block) {
  return piece.leaf.input + block * piece.leaf.bytes + piece.in_leaf;
}

inline std::byte* OutputOf(const Piece& piece, int block) {
  return piece.leaf.output + block * piece.leaf.bytes + piece.in_leaf;
}

// What a ragged call keeps for each member. See ragged_rows.h.
struct RaggedState {
  struct Unfinished {
    int member;
    u64 chunks;
  };

  explicit RaggedState(int members) : rows(members), outgoing(members), incoming(members) {}

  std::vector<PeerRows> rows;
  std::vector<Unfinished> outgoing, incoming;
};

// Made once for each communicator, so that a call allocates nothing.
class Steps {
 public:
  Steps(Transport& transport, const Kernels& kernels,
        AlgorithmFamily family = AlgorithmFamily::kAuto);

  // From now on it exchanges data with these members only, which are in order. Only a call that
  // IsPairwise may then run. If this member is among them, they must all give the same list.
  void Restrict(std::span<const int> members);

  Transport& transport() const { return transport_; }
  const Kernels& kernels() const { return kernels_; }
  RaggedState& ragged() { return ragged_; }
  StagingStores<>& stores() { return stores_; }
  AlgorithmFamily family() const {
    return family_on_trial.load(std::memory_order_relaxed).value_or(family_);
  }
  int rank() const { return transport_.rank(); }
  int size() const { return transport_.size(); }

  // Whether it also moves what this member sends itself, and fills in what nobody sends.
  bool includes_self() const { return includes_self_; }

  // Whether the leaf's output gets stores that bypass the cache.
  bool Streams(const Call& call, const Leaf& leaf) const;
  void set_outputs_are_fresh(bool are_fresh) { outputs_are_fresh_ = are_fresh; }

  // The most that fits a staging buffer once for each member.
  u64 slice_capacity() const { return transport_.capacity() / slices_ / kCacheLine * kCacheLine; }

  // The most that a member sends to one who gets as much from every other. A staging buffer grows
  // with the group, so with whole ones that member's unread messages would grow with its square.
  u64 shared_capacity() const {
    const u64 capacity = transport_.capacity();
    return std::min(capacity,
                    std::max<u64>(256 << 10, capacity / size() / kCacheLine * kCacheLine * 8));
  }

  // Calls `visit(peer)` for the others, starting at the next one so that they do not all queue for
  // the same member, and stops at the first failure.
  template <typename Visit>
  Status ForEachPeer(Visit visit) const {
    for (const int peer : peers_) JAXCOLL_TRY(visit(peer));
    return {};
  }

  Status SendToPeers(const std::byte* data, u64 bytes);

  // These two are the first of two stages of a Pipeline, whose second reads from every peer. One
  // sends all the same chunk of `shared_capacity`, and the other each a chunk of `slice_capacity`
  // from that peer's block.
  Status ShareInput(const Call& call, Range chunk);
  Status ScatterBlocks(const Call& call, Range chunk);

  // Sends each peer the part of the input that `part_for(peer)` names, as {block, range}.
  template <typename PartFor>
  Status ScatterInput(const Call& call, PartFor part_for) {
    std::byte* buffer;
    JAXCOLL_TRY(transport_.Stage(&buffer));
    return ForEachPeer([&](int peer) {
      const auto [block, range] = part_for(peer);
      transport_.Send(peer, Message(call, block, range, buffer), range.bytes());
      buffer += RoundUp(range.bytes(), kCacheLine);
      return Status();
    });
  }

  // Sends the chunk of input to each peer that `wants(peer)`. With a call's first chunk, the others
  // get an empty message, so that every two members compare their signatures.
  template <typename Wants>
  Status SendInput(const Call& call, Range chunk, Wants wants) {
    std::byte* buffer;
    JAXCOLL_TRY(transport_.Stage(&buffer));
    const std::byte* message = nullptr;
    return ForEachPeer([&](int peer) {
      if (wants(peer)) {
        if (message == nullptr) message = Message(call, 0, chunk, buffer);
        transport_.Send(peer, message, chunk.bytes());
      } else if (chunk.begin == 0) {
        transport_.Send(peer, buffer, 0);
      }
      return Status();
    });
  }

  // Takes those empty messages, from each peer that `sent_one(peer)`.
  template <typename SentOne>
  Status ReceiveEmpty(Range chunk, SentOne sent_one) {
    if (chunk.begin != 0) return {};
    return ForEachPeer([&](int peer) {
      if (!sent_one(peer)) return Status();
      JAXCOLL_TRY(transport_.Receive(peer, 0, &received_[peer]));
      transport_.Release(peer);
      return Status();
    });
  }

  // Consecutive members, upwards or downwards, with both ends.
  struct Run {
    int first, last;
  };

  // Combines this member's `block` of input with the next message of each other member of `run`, in
  // that order. The result goes to the output if `keep`, and to `copy` unless that is null.
  Status Combine(const Call& call, int block, Range range, Run run, bool keep, std::byte* copy);

  // Combines every peer's next message with this member's own `block` of input, in the members'
  // order, into the output. With `share`, sends the result to every peer too.
  Status ReduceFromPeers(const Call& call, int block, Range range, bool share);

  // Writes the peer's next message to a block of the output.
  Status ReceiveOutput(const Call& call, int peer, int block, Range range);

  // Sends a chunk of a block of the input in the peer's last message. See Transport::SendsBack.
  Status SendBack(const Call& call, int peer, int block, Range chunk);

  void Pack(const Call& call, int block, Range range, std::byte* buffer);
  void Unpack(const Call& call, int block, Range range, const std::byte* buffer) const;
  void CopyInputToOutput(const Call& call, int from_block, int to_block, Range range) const;

 private:
  void CopyInput(const Call& call, int block, Range range, std::byte* buffer, bool stream) const;

  // This range of the input in one piece: where it lies if that will do, or else in `buffer`.
  const std::byte* Message(const Call& call, int block, Range range, std::byte* buffer);

  Transport& transport_;
  const bool sends_inputs_ = transport_.SendsInputs();
  const bool sends_back_ = transport_.SendsBack();
  const Kernels& kernels_;
  const AlgorithmFamily family_;
  std::vector<int> peers_;
  int slices_;
  bool includes_self_;
  bool outputs_are_fresh_ = false;
  StagingStores<> stores_;
  std::vector<const std::byte*> received_, sources_;
  RaggedState ragged_{size()};
};

// A bucket cut into chunks. An empty bucket has one, so that its signature is still compared.
class Chunks {
 public:
  Chunks(u64 bytes, u64 chunk_bytes) : bytes_(bytes), chunk_bytes_(chunk_bytes) {}

  // Where a message costs as little as in shared memory, even a short bucket is worth cutting, so
  // that the receiver copies one chunk while the sender copies the next.
  static Chunks InQuarters(u64 bytes, u64 max_chunk_bytes) {
    constexpr u64 kStep = 8 << 10;
    return {bytes, std::min(std::max(RoundUp(bytes / 4, kStep), kStep), max_chunk_bytes)};
  }

  u64 count() const { return bytes_ <= chunk_bytes_ ? 1 : (bytes_ - 1) / chunk_bytes_ + 1; }
  Range operator[](u64 index) const {
    return {index * chunk_bytes_, std::min(bytes_, (index + 1) * chunk_bytes_)};
  }

 private:
  u64 bytes_, chunk_bytes_;
};

// Passes every chunk through the stages. Each stage runs one chunk behind the stage before it, so a
// member finds its peers' messages already there instead of waiting for each.
template <typename... Stages>
Status Pipeline(const Chunks& chunks, Stages... stages) {
  const u64 count = chunks.count();
  for (u64 tick = 0; tick < count + sizeof...(stages) - 1; ++tick) {
    Status status;
    u64 lag = 0;
    const auto advance = [&](auto& stage) {
      if (tick >= lag && tick - lag < count) status = stage(chunks[tick - lag]);
      ++lag;
      return status.ok();
    };
    if (!(advance(stages) && ...)) return status;
  }
  return {};
}

}  // namespace jaxcoll
