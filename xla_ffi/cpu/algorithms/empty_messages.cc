#include "cpu/algorithms/empty_messages.h"

namespace jaxcoll {

Status SendEmpty(Steps& steps, std::span<const int> peers) {
  if (peers.empty()) return {};
  std::byte* buffer;
  JAXCOLL_TRY(steps.transport().Stage(&buffer));
  for (const int peer : peers) steps.transport().Send(peer, buffer, 0);
  return {};
}

Status ReceiveEmpty(Steps& steps, std::span<const int> peers) {
  for (const int peer : peers) {
    const std::byte* data;
    JAXCOLL_TRY(steps.transport().Receive(peer, 0, &data));
    steps.transport().Release(peer);
  }
  return {};
}

Status DisseminationBarrier(Steps& steps) {
  const int self = steps.rank(), members = steps.size();
  for (int distance = 1; distance < members; distance *= 2) {
    const int to = (self + distance) % members, from = (self + members - distance) % members;
    JAXCOLL_TRY(SendEmpty(steps, {&to, 1}));
    JAXCOLL_TRY(ReceiveEmpty(steps, {&from, 1}));
  }
  return {};
}

}  // namespace jaxcoll
