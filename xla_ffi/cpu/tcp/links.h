// The net engine's links over TCP. Of two endpoints the lower connects, when it first needs the
// link, and both directions share the connection. The caller's thread does all the work.
#pragma once

#include <map>
#include <optional>

#include "auth/connector.h"
#include "cpu/net/directory.h"
#include "cpu/tcp/acceptor.h"
#include "cpu/tcp/link.h"

namespace jaxcoll::tcp {

// Equal on every rank.
struct Network {
  net::Directory directory;
  std::vector<auth::Address> addresses;  // Of the acceptors, by rank.
  bool has_long_paths = false;
};

class TcpLinks final : public net::Links {
 public:
  // Gives one for each endpoint of the acceptor.
  static Status Open(std::shared_ptr<Acceptor> acceptor, Network network,
                     std::vector<std::unique_ptr<net::Links>>* links);

  bool HasLongPaths() const override { return network_->has_long_paths; }
  void Send(int peer, u64 signature, std::span<const std::byte> data, int* unsent) override {
    To(peer).Send(signature, data, unsent);
  }
  const net::Message* Peek(int peer) override { return To(peer).Peek(); }
  void Release(int peer) override { To(peer).Release(); }
  void Progress() override { Sleep(0); }
  void Sleep(double seconds) override;
  const char* Failure(int peer) override { return To(peer).failure(); }
  void Close(int peer) override { To(peer).Abort(); }
  bool Abort() override;

 private:
  struct Dial {
    std::optional<auth::Connector> connector;  // None between attempts.
    Stopwatch pause;
  };

  TcpLinks(std::shared_ptr<Acceptor> acceptor, std::shared_ptr<const Network> network, int index);

  int streams() const { return HasLongPaths() ? kMaxStreams : 1; }
  Link& To(int peer);
  bool Watch(int fd, u64 id, u32 events);
  void Attach(int peer, int stream, auth::Socket socket);
  void TakeArrivals();
  void Connect(u64 id);
  void ContinueConnecting(u64 id);
  void Handle(u64 id, u32 events, bool sleeps);

  const std::shared_ptr<Acceptor> acceptor_;
  const std::shared_ptr<const Network> network_;
  const int index_, self_;  // Among this process's endpoints, and the job's.
  const auth::Socket epoll_;
  net::BufferPool spares_;
  std::vector<std::unique_ptr<Link>> links_;  // By peer.
  std::map<u64, Dial> dials_;                 // By the id of the stream.
};

}  // namespace jaxcoll::tcp
