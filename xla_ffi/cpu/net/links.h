// What the net engine needs of a network: one participant's ordered links to every other endpoint,
// opened on first use. cpu/tcp and cpu/ucx implement it.
#pragma once

#include <span>

#include "core/aligned_buffer.h"

namespace jaxcoll::net {

// Raise it with any change to what a network or an algorithm sends.
inline constexpr int kWireProtocol = 4;

// A receiver holds this many messages of each peer, so a sender can be at least that far ahead.
inline constexpr u64 kCredits = 16;

inline constexpr u64 kMaxMessageBytes = u64{1} << 30;

struct Message {
  u64 number = 0;  // From 1 on each link.
  u64 signature = 0, bytes = 0;
  AlignedBuffer buffer;
};

// One thread at a time may use it. Only Sleep waits.
class Links {
 public:
  virtual ~Links() = default;

  // Whether a round trip between some of the hosts takes milliseconds. Equal on every rank.
  virtual bool HasLongPaths() const { return false; }

  // Whether peers need Progress to run between calls too.
  virtual bool NeedsProgressWhileIdle() const { return false; }

  virtual bool HasCredit(int /*peer*/) { return true; }

  // Takes credit. Counts in `*unsent` for as long as it needs `data`.
  virtual void Send(int peer, u64 signature, std::span<const std::byte> data, int* unsent) = 0;

  // The peer's next message, once it is here. It lasts until Release.
  virtual const Message* Peek(int peer) = 0;
  virtual void Release(int peer) = 0;

  // Moves messages. Sleep returns once that has work to do, or after `seconds`.
  virtual void Progress() = 0;
  virtual void Sleep(double seconds) = 0;

  // Why the link has broken, or null.
  virtual const char* Failure(int peer) = 0;

  // Breaks the link, and reads no more of the data that was given to Send.
  virtual void Close(int peer) = 0;

  // After a fault, drops what is unsent. False if the destructor could still wait for a peer.
  virtual bool Abort() = 0;
};

}  // namespace jaxcoll::net
