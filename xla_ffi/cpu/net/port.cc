#include "cpu/net/port.h"

#include <sched.h>

namespace jaxcoll::net {
namespace {

// A reply within a rack takes less than waking a sleeper does. A longer wait leaves the core to
// XLA.
constexpr double kYieldSeconds = 100e-6;
// At 10 Gbit/s a staging buffer takes 210 µs. Sleeping that long for each leaves the link idle, so
// on a network whose waits end within this time, the port does not sleep.
constexpr double kFastLinkYieldSeconds = 600e-6;
// On a slower network, a call this long gains nothing from yielding. If XLA computes meanwhile,
// each yield would give up the core for a whole time slice, in which the link runs dry.
constexpr u64 kMinSleepingBytes = 128 << 10;
// How often a sleeper checks whether the job has failed.
constexpr double kNapSeconds = 0.05;

}  // namespace

void Port::ProgressIfIdle() {
  constexpr int kRounds = 8;  // A new connection takes several.
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || local_.watch().monitor().failed()) return;  // See ~NetEngine.
  for (int round = 0; round < kRounds; ++round) Progress();
}

double Port::YieldSeconds() const {
  if (usual_wait_ < kFastLinkYieldSeconds) return kFastLinkYieldSeconds;
  return call_bytes_ < kMinSleepingBytes ? kYieldSeconds : 0;
}

template <typename Ready>
Status Port::Await(int peer, Ready ready) {
  if (ready()) return {};
  const Stopwatch watch;
  const double limit = YieldSeconds();
  for (Progress(); !ready(); Progress()) {
    if (watch.seconds() > limit) {
      JAXCOLL_TRY(Sleep(peer, ready));
      break;
    }
    sched_yield();
  }
  if (const double waited = watch.seconds(); waited > kYieldSeconds) {
    // One wait for a late peer says little about the link.
    usual_wait_ += (std::min(waited, 4 * kFastLinkYieldSeconds) - usual_wait_) / 16;
  }
  return {};
}

template <typename Ready>
Status Port::Sleep(int peer, Ready ready) {
  const Participant awaited = directory_.participant(peer);
  for (fault::CallWatch::Wait wait(local_.watch(), awaited);; links_->Sleep(kNapSeconds)) {
    Progress();
    if (ready()) return {};
    JAXCOLL_TRY(wait.Poll());
    // Not sooner: what the peer sent just before it closed may still be on its way.
    if (wait.seconds() < fault::kReportSeconds) continue;
    if (const char* reason = links_->Failure(peer)) {
      return local_.watch().Fail(fault::Symptom::kPeerLost, awaited,
                                 std::string(reason) +
                                     ". If it still runs, it cannot be reached: check "
                                     "JAXCOLL_INTERFACE and the firewall with jaxcoll doctor.");
    }
  }
}

Status Port::Reclaim(Staging& staging) {
  for (const PendingSend& send : staging.pending) {
    JAXCOLL_TRY(Await(send.peer, [&] { return send.unsent == 0; }));
  }
  staging.pending.clear();
  return {};
}

Status Port::Drain() {
  for (Outbox& outbox : outboxes_) {
    for (Staging& staging : outbox.buffers) JAXCOLL_TRY(Reclaim(staging));
  }
  return failed_send_;
}

// XLA frees a failed call's inputs, so a send that went on would give the peer garbage.
void Port::CancelSends() {
  for (Outbox& outbox : outboxes_) {
    for (Staging& staging : outbox.buffers) {
      for (const PendingSend& send : staging.pending) {
        if (send.unsent > 0) links_->Close(send.peer);
      }
    }
  }
}

Status Port::Stage(int index, u64 capacity, std::byte** buffer) {
  JAXCOLL_TRY(failed_send_);
  Outbox& outbox = outboxes_[index];
  outbox.newest = (outbox.newest + 1) % Transport::kWindow;
  Staging& staging = outbox.buffers[outbox.newest];
  JAXCOLL_TRY(Reclaim(staging));
  *buffer = staging.buffer.Fit(capacity);
  return {};
}

// Waiting for credit adds no deadlock: there are more credits than buffers, and algorithms already
// allow for Stage to wait until the peer has released a buffer.
void Port::Send(int index, int peer, const std::byte* data, u64 bytes) {
  if (failed_send_.ok()) failed_send_ = Await(peer, [&] { return links_->HasCredit(peer); });
  if (!failed_send_.ok()) return;
  Outbox& outbox = outboxes_[index];
  PendingSend& send = outbox.buffers[outbox.newest].pending.emplace_back(PendingSend{peer});
  links_->Send(peer, local_.watch().signature(), {data, bytes}, &send.unsent);
}

Status Port::Receive(int peer, u64 least, u64* bytes, const std::byte** data) {
  JAXCOLL_TRY(failed_send_);
  const Message* message;
  JAXCOLL_TRY(Await(peer, [&] { return (message = links_->Peek(peer)) != nullptr; }));
  if (message->signature != local_.watch().signature() || message->bytes < least ||
      message->bytes > *bytes) [[unlikely]] {
    return local_.watch().Fail(fault::Symptom::kMismatch, directory_.participant(peer));
  }
  *bytes = message->bytes;
  *data = message->buffer.data();
  return {};
}

}  // namespace jaxcoll::net
