// Puts one peer's messages together from frames, which may come over several connections.
#pragma once

#include <array>

#include "cpu/net/buffer_pool.h"
#include "cpu/net/links.h"

namespace jaxcoll::tcp {

// After the handshake a connection carries only frames: this, and then `length` bytes. Both ends
// are little-endian, as every supported processor is.
struct FrameHeader {
  u64 number;     // Of the message.
  u64 signature;  // Of its call.
  u64 bytes;      // Of the whole message.
  u32 offset, length;
};

class Inbox {
 public:
  enum class Verdict {
    kAccepted,
    kTooEarly,  // Offer it again after a Release.
    kInvalid,
  };

  explicit Inbox(net::BufferPool& spares) : spares_(spares) {}

  // Gives the place for the frame's bytes. Call Complete once they are there.
  Verdict Begin(const FrameHeader& frame, std::byte** place);
  void Complete(const FrameHeader& frame) { SlotOf(frame.number).missing -= frame.length; }

  const net::Message* Peek();
  void Release();

 private:
  struct Slot {
    net::Message message;
    u64 unclaimed = 0, missing = 0;  // Bytes of which no frame has begun, and has completed.
  };

  Slot& SlotOf(u64 number) { return slots_[number % net::kCredits]; }

  net::BufferPool& spares_;
  std::array<Slot, net::kCredits> slots_;
  u64 released_ = 0;
};

}  // namespace jaxcoll::tcp
