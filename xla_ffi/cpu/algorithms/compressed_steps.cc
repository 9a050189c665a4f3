#include "cpu/algorithms/compressed_steps.h"

#include <string>

#include "cpu/algorithms/residuals.h"

namespace jaxcoll {
namespace {

u64 BlockBytes(const Encoding& encoding) { return encoding.WireBytes(encoding.block); }

auto FirstEndingAfter(std::span<const Leaf> leaves, u64 place) {
  return std::ranges::partition_point(leaves,
                                      [&](const Leaf& leaf) { return WireEnd(leaf) <= place; });
}

}  // namespace

CompressedSteps::CompressedSteps(Steps& steps, const Call& call)
    : steps_(steps), call_(call), kernels_(steps.kernels().codec), leaves_(EncodedLeaves(call)) {
  for (const Leaf& leaf : leaves_) {
    largest_block_ = std::max(largest_block_, BlockBytes(leaf.encoding));
  }
}

Status CompressedSteps::CheckRoom(u64 capacity) const {
  if (largest_block_ < capacity) return {};
  return Status::Error("a compressed block takes " + std::to_string(largest_block_) +
                       " bytes, but a message between " + std::to_string(steps_.size()) +
                       " participants holds only " + std::to_string(capacity) +
                       ". Give the codec a smaller block_size.");
}

// A full message of a coarse codec would take so long to encode that nothing overlaps.
Chunks CompressedSteps::Cut(u64 capacity) const {
  const u64 input_of_a_chunk = std::max<u64>(512 << 10, capacity);
  const u64 chunks = (call_.bytes - leaves_.front().offset) / input_of_a_chunk + 1;
  return {call_.wire_bytes, std::min(capacity - largest_block_, call_.wire_bytes / chunks + 1)};
}

u64 CompressedSteps::FirstBlock(u64 place) const {
  const auto leaf = FirstEndingAfter(leaves_, place);
  if (leaf == leaves_.end()) return call_.wire_bytes;
  const Encoding& encoding = leaf->encoding;
  const u64 blocks = BlocksBefore(*leaf, place), per_row = encoding.BlocksIn(encoding.row);
  return leaf->wire_offset + blocks / per_row * encoding.WireBytes(encoding.row) +
         blocks % per_row * BlockBytes(encoding);
}

template <typename Visit>
void CompressedSteps::ForEachRun(Range range, Visit visit) const {
  u64 offset = 0;
  auto leaf = FirstEndingAfter(leaves_, range.begin);
  for (; leaf != leaves_.end() && leaf->wire_offset < range.end; ++leaf) {
    const Encoding& encoding = leaf->encoding;
    const u64 end = BlocksBefore(*leaf, range.end);
    const u64 most = std::max<u64>(1, kUsualRun / encoding.block);
    for (u64 block = BlocksBefore(*leaf, range.begin); block < end;) {
      const Run run{encoding.Locate(block, std::min(most, end - block)), encoding, leaf->dtype,
                    leaf->feedback, StreamsResiduals(call_)};
      visit(*leaf, run, offset);
      block += encoding.BlocksIn(run.count);
      offset += encoding.WireBytes(run.count);
    }
  }
}

void CompressedSteps::Encode(int member, Range range, std::byte* message) const {
  const u32 sender = steps_.rank();
  ForEachRun(range, [&](const Leaf& leaf, const Run& run, u64 offset) {
    kernels_.encode(run, sender, leaf.input + member * leaf.bytes, message + offset, leaf.residual);
  });
  if (StreamsResiduals(call_)) kernels_.finish_streaming();
}

void CompressedSteps::Decode(int member, Range range, const std::byte* message) const {
  ForEachRun(range, [&](const Leaf& leaf, const Run& run, u64 offset) {
    kernels_.decode(run, message + offset, leaf.output + member * leaf.bytes, leaf.residual);
  });
}

void CompressedSteps::DecodeOwn(Range range) { Decode(steps_.rank(), range, TakeOwnPart()); }

Status CompressedSteps::ReceiveAndDecode(int peer, int member, Range range) const {
  const std::byte* message;
  JAXCOLL_TRY(steps_.transport().Receive(peer, Bytes(range), &message));
  Decode(member, range, message);
  steps_.transport().Release(peer);
  return {};
}

Status CompressedSteps::Share(Range range) {
  std::byte* message;
  JAXCOLL_TRY(steps_.transport().Stage(&message));
  Encode(0, range, message);
  KeepOwnPart(message);
  return steps_.SendToPeers(message, Bytes(range));
}

template <typename Add>
Status CompressedSteps::Sum(Range range, Add add) {
  Transport& transport = steps_.transport();
  const u64 bytes = Bytes(range);
  terms_.resize(steps_.size());  // Not sooner: a ragged call makes one of these for each peer.
  terms_[steps_.rank()] = TakeOwnPart();
  JAXCOLL_TRY(
      steps_.ForEachPeer([&](int peer) { return transport.Receive(peer, bytes, &terms_[peer]); }));
  add();
  return steps_.ForEachPeer([&](int peer) {
    transport.Release(peer);
    return Status();
  });
}

Status CompressedSteps::SumToOutput(Range range) {
  return Sum(range, [&] { AddToOutput(terms_, 0, range); });
}

Status CompressedSteps::SumToMessage(Range range, std::byte* message) {
  return Sum(range, [&] { AddToMessage(terms_, range, message); });
}

void CompressedSteps::AddToOutput(Messages terms, int member, Range range) const {
  ForEachRun(range, [&](const Leaf& leaf, const Run& run, u64 offset) {
    kernels_.sum(run, TermsAt(terms, offset), leaf.output + member * leaf.bytes, leaf.residual);
  });
}

void CompressedSteps::AddToMessage(Messages terms, Range range, std::byte* message) const {
  ForEachRun(range, [&](const Leaf& leaf, const Run& run, u64 offset) {
    kernels_.sum_and_encode(run, TermsAt(terms, offset), message + offset, leaf.residual);
  });
}

}  // namespace jaxcoll
