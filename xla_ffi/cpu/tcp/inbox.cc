#include "cpu/tcp/inbox.h"

namespace jaxcoll::tcp {

Inbox::Verdict Inbox::Begin(const FrameHeader& frame, std::byte** place) {
  if (frame.number <= released_ || frame.bytes > net::kMaxMessageBytes ||
      u64{frame.offset} + frame.length > frame.bytes) {
    return Verdict::kInvalid;
  }
  if (frame.number - released_ > net::kCredits) return Verdict::kTooEarly;

  Slot& slot = SlotOf(frame.number);
  net::Message& message = slot.message;
  if (message.number != frame.number) {
    message.buffer = spares_.Take(frame.bytes);
    message.number = frame.number;
    message.signature = frame.signature;
    message.bytes = slot.unclaimed = slot.missing = frame.bytes;
  }
  // With this, no frame can still be writing to a message that is complete.
  if (frame.length > slot.unclaimed || (frame.length == 0 && frame.bytes > 0) ||
      frame.signature != message.signature || frame.bytes != message.bytes) {
    return Verdict::kInvalid;
  }
  slot.unclaimed -= frame.length;
  *place = message.buffer.data() + frame.offset;
  return Verdict::kAccepted;
}

const net::Message* Inbox::Peek() {
  const Slot& slot = SlotOf(released_ + 1);
  return slot.message.number == released_ + 1 && slot.missing == 0 ? &slot.message : nullptr;
}

void Inbox::Release() { spares_.GiveBack(std::move(SlotOf(++released_).message.buffer)); }

}  // namespace jaxcoll::tcp
