#include "cpu/ucx/links.h"

#include <algorithm>

namespace jaxcoll::net {

UcxLinks::UcxLinks(std::unique_ptr<Worker> worker, std::shared_ptr<const UcxNetwork> network,
                   int self)
    : network_(std::move(network)), self_(self), worker_(std::move(worker)) {
  worker_->Listen([this](Worker::Bytes header, u64 bytes) { return OnMessage(header, bytes); });
}

UcxLinks::Link& UcxLinks::Open(int peer) {
  Link& link = links_[peer];
  if (link.connection == nullptr) link.connection = &worker_->Connect(network_->addresses[peer]);
  return link;
}

// Opens the link, since only an open one shows the peer's death.
const char* UcxLinks::Failure(int peer) {
  const Link& link = Open(peer);
  const char* reason = link.connection->failure;
  if (reason == nullptr) reason = link.inbox[(link.released + 1) % kCredits].delivery.failure;
  return reason ? (failure_ = std::string("UCX: ") + reason).c_str() : nullptr;
}

Header UcxLinks::MakeHeader(Link& link, MessageType type) const {
  link.released_as_sent = link.released;
  return {.job_key = network_->job_key,
          .signature = 0,
          .number = 0,
          .released = link.released,
          .sender = static_cast<u32>(self_),
          .type = type};
}

bool UcxLinks::HasCredit(int peer) {
  const Link& link = links_[peer];
  return link.sent - link.released_by_peer < kCredits;
}

void UcxLinks::Send(int peer, u64 signature, Worker::Bytes data, int* unsent) {
  Link& link = Open(peer);
  Header header = MakeHeader(link, MessageType::kData);
  header.signature = signature;
  header.number = ++link.sent;
  worker_->Send(*link.connection, header, data, unsent);
}

const Message* UcxLinks::Peek(int peer) {
  const Link& link = Open(peer);
  const auto& [message, delivery] = link.inbox[(link.released + 1) % kCredits];
  return message.number == link.released + 1 && delivery.is_whole ? &message : nullptr;
}

void UcxLinks::Release(int peer) {
  Link& link = links_[peer];
  spare_buffers_.GiveBack(std::move(link.inbox[++link.released % kCredits].message.buffer));
  if (link.released - link.released_as_sent < kCredits / 2) return;
  worker_->Send(*Open(peer).connection, MakeHeader(link, MessageType::kCredit), {},
                &unsent_credits_);
}

Delivery* UcxLinks::OnMessage(Worker::Bytes raw_header, u64 bytes) {
  const std::optional<Header> header =
      ReadHeader(raw_header, bytes, network_->job_key, network_->addresses.size());
  if (!header) return nullptr;
  Link& link = links_[header->sender];
  link.released_by_peer = std::clamp(header->released, link.released_by_peer, link.sent);
  if (header->type == MessageType::kCredit) return nullptr;

  auto& [message, delivery] = link.inbox[header->number % kCredits];
  if (header->number - link.released - 1 >= kCredits || header->number == message.number)
    return nullptr;
  message = {header->number, header->signature, bytes, {}};
  try {
    message.buffer = spare_buffers_.Take(bytes);
    return &(delivery = {.buffer = message.buffer.data()});
  } catch (const std::bad_alloc&) {  // It must not pass through UCX, which has called us.
    delivery = {.failure = "the receiver is out of memory"};
    return nullptr;
  }
}

}  // namespace jaxcoll::net
