#include "support/counting_network.h"

#include <bitset>
#include <cstring>
#include <deque>
#include <string_view>

#include "core/aligned_buffer.h"
#include "support/fibers.h"

namespace jaxcoll {
namespace counting {

using Members = std::bitset<1024>;

struct Buffer {
  AlignedBuffer memory;
  u64 number = 0;  // Among all that were staged.
  int unreleased = 0;
  u64 step = 0;
  u64 used = 0;
  Members heard;  // By its sender, at the first Send.
};

struct Letter {
  Buffer* buffer;
  const std::byte* data;
  u64 bytes, hash;
  Letter* next = nullptr;
};

// The unreleased messages from one member to another.
struct Queue {
  Letter *first = nullptr, *last = nullptr;
  u64 newest_buffer = 0;
  bool is_first_received = false;
};

struct Member {
  Members heard, peers;
  u64 step = 0, unread = 0, most_unread = 0;
  const void* awaited = nullptr;  // A queue or a buffer.
};

u64 HashBytes(const std::byte* data, u64 bytes) {
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(data), bytes});
}

class CountingTransport;

}  // namespace counting

struct CountingNetwork::State {
  const std::vector<u64> signatures;
  const int size = static_cast<int>(signatures.size());
  std::vector<std::vector<std::unique_ptr<counting::CountingTransport>>> transports =
      {};                                    // By outbox.
  std::vector<counting::Queue> queues = {};  // By medium, sender and receiver.
  std::vector<counting::Member> members = {};
  std::deque<counting::Letter> letters = {};
  counting::Letter* spare_letters = nullptr;
  u64 staged = 0, unreleased = 0;
  Fibers fibers{size};
  Status fault = {}, breach = {};
  NetworkReport report = {};

  Status Fail(const std::string& text) {
    if (fault.ok()) fault = Status::Error(text);
    for (int member = 0; member < size; ++member) fibers.Wake(member);
    return fault;
  }

  bool Require(bool holds, const char* otherwise) {
    if (!holds && breach.ok()) breach = Status::Error(otherwise);
    return holds;
  }

  template <typename Ready>
  Status Await(int member, const void* thing, Ready ready) {
    members[member].awaited = thing;
    while (!ready() && fault.ok()) fibers.Sleep();
    return ready() ? Status() : fault;
  }

  void Notify(int member, const void* thing) {
    if (members[member].awaited == thing) fibers.Wake(member);
  }
};

namespace counting {

class CountingTransport final : public Transport {
 public:
  CountingTransport(CountingNetwork::State& network, int rank, CountingNetwork::Outbox outbox)
      : network_(network), rank_(rank), outbox_(outbox) {}

  int rank() const override { return rank_; }
  int size() const override { return network_.size; }
  u64 capacity() const override { return outbox_.capacity; }

  Status Stage(std::byte** data) override {
    Buffer& buffer = buffers_[++staged_ % kWindow];
    JAXCOLL_TRY(network_.Await(rank_, &buffer, [&] { return buffer.unreleased == 0; }));
    *data = buffer.memory.Fit(capacity());
    std::memset(*data, 0xa5, buffer.used);  // Spoils the result of whoever still reads it.
    buffer.number = ++network_.staged;
    buffer.step = buffer.used = 0;
    buffer.heard.reset();
    return {};
  }

  void Send(int peer, const std::byte* data, u64 bytes) override {
    Buffer& buffer = buffers_[staged_ % kWindow];
    const std::byte* start = buffer.memory.data();
    if (!network_.Require(peer >= 0 && peer < size() && peer != rank_, "no such peer") ||
        !network_.Require(staged_ > 0 && data >= start && data + bytes <= start + capacity(),
                          "a message is not within the newest staging buffer")) {
      return;
    }
    Queue& queue = Between(rank_, peer);
    network_.Require(std::exchange(queue.newest_buffer, buffer.number) != buffer.number,
                     "a buffer went to a peer twice");
    if (!buffer.heard[rank_]) buffer.heard = network_.members[rank_].heard;
    ++buffer.unreleased;
    ++network_.unreleased;
    buffer.used = std::max<u64>(buffer.used, data + bytes - start);
    most_used_ = std::max(most_used_, buffer.used);
    Count(buffer, peer, bytes);

    Letter* letter =
        network_.spare_letters ? network_.spare_letters : &network_.letters.emplace_back();
    network_.spare_letters = letter->next;
    *letter = {&buffer, data, bytes, HashBytes(data, bytes)};
    (queue.first ? queue.last->next : queue.first) = letter;
    queue.last = letter;
    network_.Notify(peer, &queue);
  }

  Status Receive(int peer, u64 bytes, const std::byte** data) override {
    Queue& queue = Between(peer, rank_);
    JAXCOLL_TRY(network_.Await(rank_, &queue, [&] { return queue.first != nullptr; }));
    network_.Require(!std::exchange(queue.is_first_received, true),
                     "the last message was not released");
    if (network_.signatures[peer] != network_.signatures[rank_]) return network_.Fail("mismatch");
    if (queue.first->bytes != bytes) return network_.Fail("a message of the wrong length");
    Member& self = network_.members[rank_];
    self.heard |= queue.first->buffer->heard;
    if (bytes > 0) self.step = std::max(self.step, queue.first->buffer->step);
    *data = queue.first->data;
    return {};
  }

  void Release(int peer) override {
    Queue& queue = Between(peer, rank_);
    if (!network_.Require(std::exchange(queue.is_first_received, false), "nothing to release")) {
      return;
    }
    Letter& letter = *std::exchange(queue.first, queue.first->next);
    network_.Require(HashBytes(letter.data, letter.bytes) == letter.hash,
                     "a message changed after it was sent");
    letter.next = std::exchange(network_.spare_letters, &letter);
    network_.members[rank_].unread -= letter.bytes;
    --network_.unreleased;
    if (--letter.buffer->unreleased == 0) network_.Notify(peer, letter.buffer);
  }

  // Since this was last asked. In repeated calls, each buffer would have been used as far as any.
  u64 TakeUsedBytes() { return kWindow * std::exchange(most_used_, 0); }

 private:
  Queue& Between(int from, int to) const {
    return network_.queues[(outbox_.medium * size() + from) * size() + to];
  }

  void Count(Buffer& buffer, int peer, u64 bytes) {
    NetworkReport& report = network_.report;
    Member &sender = network_.members[rank_], &receiver = network_.members[peer];
    sender.peers[peer] = receiver.peers[rank_] = true;
    ++report.members[rank_].messages_sent;
    ++report.members[peer].messages_received;
    if (bytes == 0) return;
    if (buffer.step == 0) buffer.step = ++sender.step;
    report.steps = std::max(report.steps, buffer.step);
    report.messages += 1;
    report.bytes += bytes;
    report.bytes_by_pair[rank_][peer] += bytes;
    report.members[peer].bytes_received += bytes;
    report.max_bytes_of_one_member =
        std::max(report.max_bytes_of_one_member, report.members[rank_].bytes_sent += bytes);
    receiver.most_unread = std::max(receiver.most_unread, receiver.unread += bytes);
  }

  CountingNetwork::State& network_;
  const int rank_;
  const CountingNetwork::Outbox outbox_;
  Buffer buffers_[kWindow];
  u64 staged_ = 0, most_used_ = 0;
};

}  // namespace counting

u64 NetworkReport::Outflow(int unit, bool inwards) const {
  const int size = static_cast<int>(members.size());
  std::vector<u64> by_unit(size / unit + 1);
  for (int from = 0; from < size; ++from) {
    const u64* sent = bytes_by_pair[from].data();
    for (int to = 0; to < size; ++to) {
      if (sent[to] > 0 && from / unit != to / unit)
        by_unit[(inwards ? to : from) / unit] += sent[to];
    }
  }
  return std::ranges::max(by_unit);
}

CountingNetwork::CountingNetwork(std::vector<u64> signatures, std::vector<Outbox> outboxes)
    : state_(new State{std::move(signatures)}) {
  const int size = state_->size, media = 1 + std::ranges::max(outboxes, {}, &Outbox::medium).medium;
  state_->queues.resize(media * size * size);
  for (const Outbox outbox : outboxes) {
    auto& transports = state_->transports.emplace_back();
    for (int member = 0; member < size; ++member) {
      transports.push_back(std::make_unique<counting::CountingTransport>(*state_, member, outbox));
    }
  }
}

CountingNetwork::~CountingNetwork() = default;

Transport& CountingNetwork::transport(int member, int outbox) {
  return *state_->transports[outbox][member];
}

NetworkReport CountingNetwork::Run(const std::function<Status(int)>& body) {
  State& network = *state_;
  NetworkReport& report = network.report = {};
  const size_t size = network.size;
  network.members.assign(size, {});
  report.members.resize(size);
  report.bytes_by_pair.assign(size, std::vector<u64>(size));
  report.errors.resize(size);
  network.fibers.Run(
      [&](int rank) {
        counting::Members& heard = network.members[rank].heard.set(rank);
        const Status status = body(rank);
        if (!status.ok()) report.errors[rank] = status.message();
        network.Require(!status.ok() || heard.count() == size, "a member has not heard from all");
      },
      [&] { static_cast<void>(network.Fail("deadlock")); });

  if (std::ranges::all_of(report.errors, &std::string::empty)) {
    network.Require(network.unreleased == 0, "a message is left");
  }
  for (size_t rank = 0; rank < size; ++rank) {
    if (!network.breach.ok()) report.errors[rank] = network.breach.message();
    MemberReport& costs = report.members[rank];
    costs.peers = network.members[rank].peers.count();
    costs.buffer_bytes = network.members[rank].most_unread;
    for (const auto& outbox : network.transports)
      costs.buffer_bytes += outbox[rank]->TakeUsedBytes();
  }
  return std::move(report);
}

NetworkReport RunOnNetwork(const std::vector<u64>& signatures, u64 capacity,
                           const std::function<Status(Transport&)>& member) {
  CountingNetwork network(signatures, {{capacity}});
  return network.Run([&](int rank) { return member(network.transport(rank)); });
}

}  // namespace jaxcoll
