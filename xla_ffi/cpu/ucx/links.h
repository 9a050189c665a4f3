// The net engine's links over UCX.
#pragma once

#include <array>
#include <unordered_map>

#include "cpu/net/buffer_pool.h"
#include "cpu/net/links.h"
#include "cpu/ucx/worker.h"

namespace jaxcoll::net {

// Equal on every rank.
struct UcxNetwork {
  u64 job_key;
  std::vector<std::string> addresses;  // Of the workers, by endpoint.
};

class UcxLinks final : public Links {
 public:
  UcxLinks(std::unique_ptr<Worker> worker, std::shared_ptr<const UcxNetwork> network, int self);
  ~UcxLinks() override { worker_->Disconnect(); }

  bool NeedsProgressWhileIdle() const override { return true; }
  bool HasCredit(int peer) override;
  void Send(int peer, u64 signature, Worker::Bytes data, int* unsent) override;
  const Message* Peek(int peer) override;
  void Release(int peer) override;
  void Progress() override { worker_->Progress(); }
  void Sleep(double seconds) override { worker_->Sleep(seconds); }
  const char* Failure(int peer) override;
  void Close(int peer) override { worker_->Close(*Open(peer).connection); }

  // UCX's close can wait for a peer: over TCP, it makes a blocking send to a socket that may be
  // full.
  bool Abort() override { return false; }

 private:
  struct Slot {
    Message message;
    Delivery delivery;
  };
  struct Link {
    Connection* connection = nullptr;
    u64 sent = 0, released_by_peer = 0;
    u64 released = 0, released_as_sent = 0;
    std::array<Slot, kCredits> inbox;  // By number.
  };

  Link& Open(int peer);
  Header MakeHeader(Link& link, MessageType type) const;
  Delivery* OnMessage(Worker::Bytes raw_header, u64 bytes);

  const std::shared_ptr<const UcxNetwork> network_;
  const int self_;
  std::unordered_map<int, Link> links_;
  net::BufferPool spare_buffers_;
  int unsent_credits_ = 0;
  std::string failure_;
  const std::unique_ptr<Worker> worker_;  // Last, since it writes to the inboxes until it is gone.
};

}  // namespace jaxcoll::net
