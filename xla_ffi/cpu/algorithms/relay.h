// The verbs of algorithms in which members pass on what they have received: rings, trees and
// recursive doubling. They need at least two members.
#pragma once

#include <span>

#include "cpu/algorithms/partials.h"
#include "cpu/algorithms/steps.h"

namespace jaxcoll {

// A chunk that many members pass on in turn: long enough to be worth a message, and short enough to
// fill a long chain soon. The staging buffers of every host hold it.
inline constexpr u64 kRelayBytes = 128 << 10;

// A partial that lies in a staging buffer.
struct Partial {
  const std::byte* data = nullptr;  // If null, this stands for the member's own input.
  u64 begin = 0;                    // Of the range.
};

// Consecutive blocks of the output. After the last member's comes the first's.
struct Blocks {
  int first = 0, count = 1;
};

// Made for one call.
class Relay {
 public:
  Relay(Steps& steps, const Call& call) : steps_(steps), call_(call) {}

  // The member `distance` places on from this one, for a distance of at least -size.
  int Neighbour(int distance) const {
    return (steps_.rank() + steps_.size() + distance) % steps_.size();
  }

  // The longest range whose partial fits a staging buffer.
  u64 partial_capacity() const;

  // Members whose calls differ may run different algorithms, and wait for messages that nobody
  // sends. But if each first sends to the next member and first listens to the one before, one of
  // them is sure to see a foreign signature. An algorithm that starts otherwise calls this first.
  // It sends an empty message, and the later verbs await the neighbour's, so it adds no step.
  Status BeginHandshake();

  // From here on, this member's input is this block of its leaves.
  void UseBlock(int block) { block_ = block; }

  // Sends a range of `own`, which is the input or the newest partial.
  Status SendPartial(int peer, Partial own, Range range);

  // Combines one value for each of up to four `members`, in that order: `*own` for this member,
  // and its next message for a peer. The result replaces `*own`.
  Status Combine(std::span<const int> members, Range range, Partial* own);

  // The same, where the values cover all members: divides a mean, rounds, and writes the output.
  Status Finish(std::span<const int> members, Range range, Partial own);

  // The same range of each block travels in one message.
  Status SendOutput(std::span<const int> peers, Blocks blocks, Range range);
  Status ReceiveOutput(int peer, Blocks blocks, Range range);

  // Starts a gather: copies the input to this member's block of the output.
  void PlaceInput(Range range) const;

 private:
  Status Stage(std::byte** buffer);
  Status Receive(int peer, u64 bytes, const std::byte** data);
  Status AwaitHandshake();
  Status Reduce(std::span<const int> members, Range range, Partial own, std::byte* partial);

  Steps& steps_;
  const Call& call_;
  int block_ = 0;
  bool handshake_due_ = false;
  bool has_staged_ = false;
};

}  // namespace jaxcoll
