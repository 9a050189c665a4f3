// The memory that the processes of one host share. Its size depends only on how many take part.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "core/call.h"
#include "core/group.h"
#include "cpu/algorithms/transport.h"

namespace jaxcoll::shm {

// Everything here starts as zeros. An endpoint is the place of one participant: each process has
// one for each of its devices, and one for process mode.

struct alignas(kCacheLine) Message {
  std::atomic<u64> number;  // From 1. Written last.
  u64 signature;
  u64 offset;  // From the start of the first outbox.
  u64 bytes;
  u64 released;  // A copy of the opposite channel's, which saves reading that line.
};

// From one endpoint to another.
struct Channel {
  Message messages[Transport::kWindow];
  // The newest message that the receiver is done with.
  alignas(kCacheLine) std::atomic<u64> released;
};

struct Endpoint {
  // A futex: while this endpoint sleeps, 1 + the endpoint that it waits for.
  alignas(kCacheLine) std::atomic<u32> awaiting;
};

struct HostProcess {
  int rank;
  int devices;
};

class Segment {
 public:
  // Maps `fd`, an anonymous file that all of `processes` hold, and takes it over.
  static Status Attach(int fd, int rank, std::vector<HostProcess> processes,
                       std::unique_ptr<Segment>* segment);
  ~Segment();

  int endpoints() const { return static_cast<int>(participants_.size()); }
  Participant participant(int endpoint) const { return participants_[endpoint]; }
  int FindEndpoint(Participant participant) const;  // -1 if it is not on this host.
  int devices() const { return endpoints() - static_cast<int>(processes_.size()); }

  Endpoint& endpoint(int index) const { return endpoints_[index]; }
  Channel& channel(int from, int to) const { return channels_[u64(from) * endpoints() + to]; }

  // An outbox is the kWindow staging buffers of an endpoint. It takes no memory until it is
  // reserved, since most jobs use only the devices' endpoints or only the processes'.
  Status ReserveOutbox(int endpoint) const;
  u64 buffer_bytes() const { return buffer_bytes_; }
  std::byte* outbox(int index) const {
    return outboxes_ + index * (Transport::kWindow * buffer_bytes_);
  }

  // An endpoint for process mode also has spare buffers, which take no memory until it asks for
  // them. Gives null if it has no such spare, or there is no memory for it.
  std::byte* ReserveSpare(int endpoint, int index) const;

 private:
  Segment(int fd, int rank, std::vector<HostProcess> processes);
  Status Map();
  Status OutOfMemory(u64 bytes) const;
  bool ReservePages(u64 offset, u64 bytes) const;

  int fd_;
  int rank_;
  std::vector<HostProcess> processes_;
  std::vector<Participant> participants_;
  u64 buffer_bytes_ = 0;
  int spares_ = 0;  // Of each process.
  u64 outboxes_at_ = 0, spares_at_ = 0;
  u64 bytes_ = 0;
  std::byte* base_ = nullptr;
  Endpoint* endpoints_ = nullptr;
  Channel* channels_ = nullptr;
  std::byte* outboxes_ = nullptr;
};

}  // namespace jaxcoll::shm
