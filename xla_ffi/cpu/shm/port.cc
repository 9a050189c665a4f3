#include "cpu/shm/port.h"

#include <sched.h>

#include <utility>

#include "core/stopwatch.h"
#include "cpu/shm/futex.h"
#include "cpu/shm/waiting.h"

namespace jaxcoll::shm {
namespace {

constexpr double kShortestNapSeconds = 200e-6;
// The start of a message is prefetched. After that, the processor's own prefetcher has caught on.
constexpr u64 kPrefetchedBytes = 2048;

void PrefetchForWriting(const void* line) {
#if defined(__x86_64__)
  asm volatile("prefetchw %0" : : "m"(*static_cast<const char*>(line)));  // GCC's needs -mprfchw.
#else
  __builtin_prefetch(line, /*for writing*/ 1);
#endif
}

}  // namespace

Port::Port(const Segment& segment, int self, fault::CallWatch watch)
    : segment_(segment),
      self_(self),
      watch_(watch),
      crowded_(segment.devices() > UsableCores()),
      has_spare_cores_(UsableCores() > 1 &&
                       std::cmp_less(segment.devices(), std::thread::hardware_concurrency())),
      links_(segment.endpoints()) {
  for (int i = 0; i < Transport::kWindow; ++i) {
    buffers_[i].data = segment.outbox(self) + i * segment.buffer_bytes();
    buffers_[i].pending.reserve(segment.endpoints());
  }
}

template <typename Ready>
Status Port::Await(int peer, Ready ready) {
  return Spin(ready) ? Status() : Sleep(peer, ready);
}

template <typename Ready>
bool Port::Spin(Ready ready) {
  for (int spin = crowded_ ? kSpins - 1 : 0; spin < kSpins; ++spin) {
    if (ready()) return true;
    PauseCpu();
  }
  for (const Stopwatch watch; watch.seconds() < kYieldSeconds; sched_yield()) {
    if (ready()) return true;
    if (network_ != nullptr) network_->Progress();
  }
  return false;
}

// No wake-up is lost: the sleeper sets `awaiting` and then checks for the message, while the sender
// writes the message and then checks `awaiting`, all with sequentially consistent operations.
template <typename Ready>
Status Port::Sleep(int peer, Ready ready) {
  std::atomic<u32>& awaiting = segment_.endpoint(self_).awaiting;
  for (fault::CallWatch::Wait wait(watch_, segment_.participant(peer));;) {
    awaiting.store(peer + 1);
    const bool is_ready = ready();
    if (Status status = is_ready ? Status() : wait.Poll(); is_ready || !status.ok()) {
      awaiting.store(0);
      return status;
    }
    // The network cannot wake a futex, so its messages move only between naps.
    const double short_nap = std::clamp(wait.seconds() / 8, kShortestNapSeconds, kNapSeconds);
    SleepWhile(awaiting, peer + 1, network_ ? short_nap : kNapSeconds);
    if (network_ != nullptr) network_->Progress();
  }
}

void Port::Notify(int peer) {
  std::atomic<u32>& awaiting = segment_.endpoint(peer).awaiting;
  u32 for_this_port = self_ + 1;
  if (awaiting.load() == for_this_port && awaiting.compare_exchange_strong(for_this_port, 0)) {
    Wake(awaiting);
  }
}

Status Port::Stage(std::byte** buffer) {
  newest_buffer_ = (newest_buffer_ + 1) % Transport::kWindow;
  Buffer& next = buffers_[newest_buffer_];
  for (const PendingSend send : next.pending) {
    const auto is_released = [&] { return IsReleased(send); };
    if (Spin(is_released)) continue;
    // A call must not wait for a rank outside its group, which may have stalled in an earlier one.
    if (!IsMember(send.peer) && Park(next)) break;
    JAXCOLL_TRY(Sleep(send.peer, is_released));
  }
  next.pending.clear();
  *buffer = next.data;
  return parked_.empty() ? Status() : CheckParked();
}

bool Port::IsReleased(const PendingSend& send) {
  u64& known = links_[send.peer].known_released;
  return known >= send.number ||
         (known = segment_.channel(self_, send.peer).released.load()) >= send.number;
}

bool Port::IsMember(int peer) const {
  return std::ranges::count(members_, segment_.participant(peer)) > 0;
}

// Sets the buffer aside with its pending sends, and puts another in its place if there is one.
bool Port::Park(Buffer& buffer) {
  if (unparked_.empty()) {
    std::byte* spare = segment_.ReserveSpare(self_, reserved_spares_);
    if (spare == nullptr) return false;
    ++reserved_spares_;
    unparked_.push_back(spare);
  }
  parked_.push_back(std::exchange(buffer, {unparked_.back()}));
  unparked_.pop_back();
  return true;
}

// A parked message still takes a slot of its channel, so a member must read it before it gets more.
Status Port::CheckParked() {
  for (Buffer& buffer : parked_) {
    for (const PendingSend send : buffer.pending) {
      if (IsMember(send.peer)) JAXCOLL_TRY(Await(send.peer, [&] { return IsReleased(send); }));
    }
    std::erase_if(buffer.pending, [&](const PendingSend& send) { return IsReleased(send); });
    if (buffer.pending.empty()) unparked_.push_back(buffer.data);
  }
  std::erase_if(parked_, [](const Buffer& buffer) { return buffer.pending.empty(); });
  return {};
}

u64 Port::Post(int peer, const std::byte* data, u64 bytes) {
  const u64 number = ++links_[peer].sent;
  Message& message = segment_.channel(self_, peer).messages[number % Transport::kWindow];
  message.signature = watch_.signature();
  message.offset = data - segment_.outbox(0);
  message.bytes = bytes;
  message.released = links_[peer].released;
  message.number.store(number);
  Notify(peer);
  return number;
}

// The channel has room: it has a slot for each buffer, and a buffer goes to a peer at most once.
void Port::Send(int peer, const std::byte* data, u64 bytes) {
  buffers_[newest_buffer_].pending.push_back({peer, Post(peer, data, bytes)});
}

// Replies in the chunk that was just read, which is already in this core's cache. The two peers
// thus keep reusing the last two buffers that each staged, so those stay in use until the peer has
// read this reply. The channel has room: the peer's last message shows that at most three are
// unread.
void Port::SendBack(int peer, const std::byte* data, u64 bytes) {
  const u64 number = Post(peer, data, bytes);
  for (const int age : {0, 1}) {
    for (PendingSend& send :
         buffers_[(newest_buffer_ + Transport::kWindow - age) % Transport::kWindow].pending) {
      if (send.peer == peer) send.number = number;
    }
  }
}

Status Port::Receive(int peer, u64 bytes, const std::byte** data) {
  const u64 number = ++links_[peer].received;
  const Message& message = segment_.channel(peer, self_).messages[number % Transport::kWindow];
  JAXCOLL_TRY(Await(peer, [&] { return message.number.load() == number; }));
  if (message.signature != watch_.signature() || message.bytes != bytes) [[unlikely]] {
    return watch_.Fail(fault::Symptom::kMismatch, segment_.participant(peer));
  }
  *data = segment_.outbox(0) + message.offset;
  for (u64 at = 0; at < std::min(bytes, kPrefetchedBytes); at += kCacheLine) {
    __builtin_prefetch(*data + at);
  }
  links_[peer].known_released = std::max(links_[peer].known_released, message.released);
  return {};
}

void Port::Release(int peer) {
  segment_.channel(peer, self_).released.store(links_[peer].released = links_[peer].received);
  Notify(peer);
}

void Port::PrefetchForNextCall(u64 bytes) const {
  const std::byte* next = buffers_[(newest_buffer_ + 1) % Transport::kWindow].data;
  for (u64 at = 0; at < std::min(bytes, kPrefetchedBytes); at += kCacheLine) {
    PrefetchForWriting(next + at);
  }
}

}  // namespace jaxcoll::shm
