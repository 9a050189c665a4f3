// Transports for the fibers of one thread. They count what passes, report an algorithm that breaks
// Transport's contract, and see a deadlock as soon as every member waits.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "cpu/algorithms/transport.h"

namespace jaxcoll {

// What one member has cost.
struct MemberReport {
  u64 bytes_sent = 0, bytes_received = 0;
  u64 messages_sent = 0, messages_received = 0;  // Empty ones too.
  u64 peers = 0;                                 // With which a message passed, either way.
  u64 buffer_bytes = 0;  // What it used of its staging buffers, and the most that it had unread.
};

struct NetworkReport {
  // Empty messages are not counted. In one step a member sends one staging buffer, to any peers,
  // after all the steps whose messages it has received.
  u64 steps = 0, messages = 0, bytes = 0;
  u64 max_bytes_of_one_member = 0;
  std::vector<MemberReport> members;
  std::vector<std::vector<u64>> bytes_by_pair;  // By sender and receiver.
  // By member: kMismatch, kDeadlock, how the contract was broken, or nothing.
  std::vector<std::string> errors;

  // The most that `unit` consecutive members sent to the others, or got from them.
  u64 Outflow(int unit, bool inwards = false) const;
};

inline constexpr char kMismatch[] = "jaxcoll: mismatch";
inline constexpr char kDeadlock[] = "jaxcoll: deadlock";

class CountingNetwork {
 public:
  // Each member has a transport for each outbox. Those of one medium share a link to each peer.
  struct Outbox {
    u64 capacity;
    int medium = 0;
  };

  CountingNetwork(std::vector<u64> signatures, std::vector<Outbox> outboxes);
  ~CountingNetwork();

  Transport& transport(int member, int outbox = 0);

  // Runs `body` on a fiber for each member. As on the real engines, the first fault ends every
  // wait, and is final. A member that succeeds must have heard from all, at least through others.
  NetworkReport Run(const std::function<Status(int member)>& body);

  struct State;

 private:
  const std::unique_ptr<State> state_;
};

// With one outbox.
NetworkReport RunOnNetwork(const std::vector<u64>& signatures, u64 capacity,
                           const std::function<Status(Transport&)>& member);

}  // namespace jaxcoll
