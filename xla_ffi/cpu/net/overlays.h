// Transports that are made of others.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "cpu/algorithms/transport.h"

namespace jaxcoll::net {

// Receives from the members of `host` through `near`, and from the others through `far`. A staging
// buffer belongs to one of the two, so it sends only through `out`.
class SplitTransport : public Transport {
 public:
  SplitTransport(Transport& out, Transport& near, Transport& far, std::span<const int> host,
                 u64 capacity)
      : out_(out), near_(near), far_(far), host_(host), capacity_(capacity) {}

  int rank() const override { return far_.rank(); }
  int size() const override { return far_.size(); }
  u64 capacity() const override { return capacity_; }

  Status Stage(std::byte** buffer) override { return out_.Stage(buffer); }
  void Send(int peer, const std::byte* data, u64 bytes) override { out_.Send(peer, data, bytes); }
  bool SendsInputs() const override { return out_.SendsInputs(); }
  Status Receive(int peer, u64 bytes, const std::byte** data) override {
    return From(peer).Receive(peer, bytes, data);
  }
  void Release(int peer) override { From(peer).Release(peer); }

 private:
  Transport& From(int peer) const { return std::ranges::binary_search(host_, peer) ? near_ : far_; }

  Transport &out_, &near_, &far_;
  const std::span<const int> host_;
  const u64 capacity_;
};

// Can leave out empty messages, once a barrier has compared the signatures that they would carry.
// Members that have nothing for each other then need no connection.
class SparseTransport final : public SplitTransport {
 public:
  explicit SparseTransport(Transport& network)
      : SplitTransport(network, network, network, {}, network.capacity()), skipped_(size()) {}

  void SkipEmptyMessages(bool skips) { skips_ = skips; }

  void Send(int peer, const std::byte* data, u64 bytes) override {
    if (bytes > 0 || !skips_) SplitTransport::Send(peer, data, bytes);
  }
  Status Receive(int peer, u64 bytes, const std::byte** data) override {
    static constexpr std::byte kNothing{};
    *data = &kNothing;
    skipped_[peer] = bytes == 0 && skips_;
    return skipped_[peer] ? Status() : SplitTransport::Receive(peer, bytes, data);
  }
  void Release(int peer) override {
    if (!skipped_[peer]) SplitTransport::Release(peer);
  }

 private:
  bool skips_ = false;
  std::vector<bool> skipped_;  // By peer: its last message.
};

}  // namespace jaxcoll::net
