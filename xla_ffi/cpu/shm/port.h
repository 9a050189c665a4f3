// One participant's side of its channels to every other on the host. All its groups share it, so a
// new group takes no more memory. The verbs are Transport's, with endpoints for peers.
#pragma once

#include <array>
#include <vector>

#include "cpu/shm/segment.h"
#include "fault/call_watch.h"

namespace jaxcoll::shm {

// A transport whose messages move only while it is polled, as the network's do.
class Pollable {
 public:
  virtual ~Pollable() = default;
  virtual void Progress() = 0;
};

class alignas(kCacheLine) Port {
 public:
  Port(const Segment& segment, int self, fault::CallWatch watch);

  // Messages carry the call's signature from here on. Waits keep `network` moving.
  Status Begin(const fault::ActiveCall& call, Pollable* network = nullptr) {
    network_ = network;
    members_ = call.group.members;
    return watch_.Begin(call);
  }

  fault::CallWatch& watch() { return watch_; }

  Status Stage(std::byte** buffer);
  void Send(int peer, const std::byte* data, u64 bytes);
  Status Receive(int peer, u64 bytes, const std::byte** data);
  void Release(int peer);
  void SendBack(int peer, const std::byte* data, u64 bytes);

  // After a call. Fetches the start of the next staging buffer from the core that read it last,
  // while the program does its own work.
  void PrefetchForNextCall(u64 bytes) const;

  bool has_spare_cores() const { return has_spare_cores_; }

 private:
  struct Link {
    u64 sent = 0;
    u64 received = 0;
    u64 released = 0;
    u64 known_released = 0;  // Saves reading the peer's cache line.
  };
  // A message that the peer may not have read yet, and that so keeps its buffer in use.
  struct PendingSend {
    int peer;
    u64 number;
  };

  struct Buffer {
    std::byte* data;
    std::vector<PendingSend> pending = {};
  };

  bool IsReleased(const PendingSend& send);
  bool IsMember(int peer) const;
  bool Park(Buffer& buffer);
  Status CheckParked();

  template <typename Ready>
  Status Await(int peer, Ready ready);
  template <typename Ready>
  bool Spin(Ready ready);
  template <typename Ready>
  Status Sleep(int peer, Ready ready);
  void Notify(int peer);
  u64 Post(int peer, const std::byte* data, u64 bytes);  // Returns the message's number.

  const Segment& segment_;
  const int self_;
  fault::CallWatch watch_;
  const bool crowded_;  // More devices than cores: the peer may need this very core.
  const bool has_spare_cores_;
  Pollable* network_ = nullptr;
  std::span<const Participant> members_;  // Of the current call.
  std::vector<Link> links_;
  std::array<Buffer, Transport::kWindow> buffers_;  // Staged in turn.
  int newest_buffer_ = 0;
  // Buffers that a slow reader in another group has kept, and those of them that are free again.
  std::vector<Buffer> parked_;
  std::vector<std::byte*> unparked_;
  int reserved_spares_ = 0;
};

}  // namespace jaxcoll::shm
