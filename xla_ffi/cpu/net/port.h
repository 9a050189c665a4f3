// One participant's side of the network. All its groups share it. The verbs are Transport's, with
// endpoints for peers, and with a choice of outboxes so that levels do not hold each other up.
#pragma once

#include <deque>
#include <mutex>

#include "cpu/net/directory.h"
#include "cpu/net/links.h"
#include "cpu/shm/port.h"

namespace jaxcoll::net {

class Port final : public shm::Pollable {
 public:
  static constexpr int kOutboxes = 3;

  // `local` is the same participant's port on its host.
  Port(std::unique_ptr<Links> links, const Directory& directory, shm::Port& local)
      : directory_(directory), local_(local), links_(std::move(links)) {}

  Links& links() const { return *links_; }

  // Runs `body` as one call, and returns when what it sent has left the outboxes.
  template <typename Body>
  Status Run(const fault::ActiveCall& call, Body body) {
    const std::lock_guard lock(mutex_);
    call_bytes_ = call.call->bytes;
    Status status = local_.Begin(call, this);
    try {
      if (status.ok()) status = body();
      if (status.ok()) status = Drain();
    } catch (const std::bad_alloc&) {
      status = local_.watch().Fail(fault::Symptom::kError, {},
                                   "It ran out of memory. Give it more, or pass smaller arrays.");
    }
    if (!status.ok()) CancelSends();
    return status;
  }

  void Progress() override { links_->Progress(); }

  // For another thread: accepts connections and finishes sends while no call is running.
  void ProgressIfIdle();

  Status Stage(int outbox, u64 capacity, std::byte** buffer);
  void Send(int outbox, int peer, const std::byte* data, u64 bytes);
  // Takes a message of `least` to `*bytes`, and sets that to its length.
  Status Receive(int peer, u64 least, u64* bytes, const std::byte** data);
  void Release(int peer) { links_->Release(peer); }

 private:
  struct PendingSend {
    int peer;
    int unsent = 0;
  };
  struct Staging {
    AlignedBuffer buffer;
    std::deque<PendingSend> pending;
  };
  struct Outbox {
    std::array<Staging, Transport::kWindow> buffers;
    int newest = 0;
  };

  double YieldSeconds() const;
  template <typename Ready>
  Status Await(int peer, Ready ready);
  template <typename Ready>
  Status Sleep(int peer, Ready ready);
  Status Reclaim(Staging& staging);
  Status Drain();
  void CancelSends();

  std::mutex mutex_;
  const Directory& directory_;
  shm::Port& local_;
  std::array<Outbox, kOutboxes> outboxes_;  // Sends use it until `links_` is gone.
  const std::unique_ptr<Links> links_;
  Status failed_send_;
  u64 call_bytes_ = 0;
  double usual_wait_ = 0;  // A moving average of the seconds of long waits.
};

}  // namespace jaxcoll::net
