#include "cpu/tcp/links.h"

#include <sys/epoll.h>

#include <cmath>

#include "auth/tuning.h"

namespace jaxcoll::tcp {
namespace {

constexpr u64 kArrivalsId = ~u64{0};
constexpr double kRedialSeconds = 0.2;

u64 StreamId(int peer, int stream) { return static_cast<u64>(peer) * kMaxStreams + stream; }

// A link may come back, and only JAXCOLL_TIMEOUT decides how long a call waits for that.
bool IsOutage(int error) {
  return error == ETIMEDOUT || error == EHOSTUNREACH || error == ENETUNREACH;
}

}  // namespace

Status TcpLinks::Open(std::shared_ptr<Acceptor> acceptor, Network network,
                      std::vector<std::unique_ptr<net::Links>>* links) {
  const auto shared = std::make_shared<const Network>(std::move(network));
  for (int index = 0; index < acceptor->endpoints(); ++index) {
    std::unique_ptr<TcpLinks> opened(new TcpLinks(acceptor, shared, index));
    if (!opened->epoll_.is_open() || !opened->Watch(acceptor->event(index), kArrivalsId, EPOLLIN)) {
      return Status::Error("could not watch the network: " + auth::DescribeError(errno) + ".");
    }
    links->push_back(std::move(opened));
  }
  return {};
}

TcpLinks::TcpLinks(std::shared_ptr<Acceptor> acceptor, std::shared_ptr<const Network> network,
                   int index)
    : acceptor_(std::move(acceptor)),
      network_(std::move(network)),
      index_(index),
      self_(network_->directory.Find({acceptor_->rank(), index - 1})),
      epoll_(epoll_create1(EPOLL_CLOEXEC)),
      links_(network_->directory.endpoints()) {}

Link& TcpLinks::To(int peer) {
  if (links_[peer] == nullptr) [[unlikely]] {
    links_[peer] = std::make_unique<Link>(streams(), spares_);
    for (int stream = 0; self_ < peer && stream < streams(); ++stream)
      Connect(StreamId(peer, stream));
  }
  return *links_[peer];
}

bool TcpLinks::Abort() {
  for (const std::unique_ptr<Link>& link : links_) {
    if (link != nullptr) link->Abort();
  }
  return true;
}

// Also for a descriptor that is watched already. Either way, an event follows if it is ready.
bool TcpLinks::Watch(int fd, u64 id, u32 events) {
  epoll_event event{.events = events | EPOLLET, .data = {.u64 = id}};
  if (epoll_ctl(epoll_.fd(), EPOLL_CTL_ADD, fd, &event) == 0) return true;
  return errno == EEXIST && epoll_ctl(epoll_.fd(), EPOLL_CTL_MOD, fd, &event) == 0;
}

void TcpLinks::Attach(int peer, int stream, auth::Socket socket) {
  Link& link = To(peer);
  if (!link.Awaits(stream)) return;
  if (!Watch(socket.fd(), StreamId(peer, stream), EPOLLIN | EPOLLOUT | EPOLLRDHUP)) {
    return link.GiveUp(stream, auth::DescribeError(errno));
  }
  if (HasLongPaths()) auth::TuneForLongPath(socket.fd());
  link.Attach(stream, std::move(socket));
}

void TcpLinks::TakeArrivals() {
  for (auto& [socket, peer, stream] : acceptor_->Take(index_)) {
    if (peer < static_cast<u64>(self_) && stream < streams())
      Attach(peer, stream, std::move(socket));
  }
}

void TcpLinks::Connect(u64 id) {
  const auto [rank, device] = network_->directory.participant(id / kMaxStreams);
  dials_[id].connector.emplace(
      acceptor_->key(), MakeRoute(self_, rank, 1 + device, id % kMaxStreams),
      network_->addresses[rank], HasLongPaths() ? auth::TuneForLongPath : auth::TuneForData);
  ContinueConnecting(id);
}

void TcpLinks::ContinueConnecting(u64 id) {
  const int peer = id / kMaxStreams, stream = id % kMaxStreams;
  Dial& dial = dials_[id];
  if (!dial.connector) return;
  auth::Connector& connector = *dial.connector;
  const auth::Connector::State state = connector.Advance();
  if (state == auth::Connector::State::kPending) {
    if (Watch(connector.awaited().fd, id, connector.awaited().events)) return;
    To(peer).GiveUp(stream, auth::DescribeError(errno));
  } else if (state == auth::Connector::State::kDone) {
    Attach(peer, stream, connector.Take());
  } else if (IsOutage(connector.error())) {
    dial.connector.reset();
    dial.pause = {};
    return;
  } else {
    To(peer).GiveUp(stream, connector.failure());
  }
  dials_.erase(id);
}

void TcpLinks::Handle(u64 id, u32 events, bool sleeps) {
  if (id == kArrivalsId) return TakeArrivals();
  if (dials_.contains(id)) return ContinueConnecting(id);
  Link& link = *links_[id / kMaxStreams];
  const bool is_closing = events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR);
  if (events & EPOLLOUT || is_closing) link.Write(id % kMaxStreams);
  if (events & EPOLLIN || is_closing) link.Read(id % kMaxStreams, is_closing, sleeps);
}

void TcpLinks::Sleep(double seconds) {
  epoll_event events[64];
  const int count = epoll_wait(epoll_.fd(), events, std::size(events), std::ceil(seconds * 1000));
  for (int i = 0; i < count; ++i) Handle(events[i].data.u64, events[i].events, seconds > 0);
  if (count == 0 &&
      seconds > 0) {  // A kernel that is short of memory may never hold a whole frame.
    for (const std::unique_ptr<Link>& link : links_) {
      if (link != nullptr) link->ReadPartialFrames();
    }
  }
  for (auto next = dials_.begin(); next != dials_.end();) {
    const auto& [id, dial] = *next++;  // Connect may erase it.
    if (!dial.connector && dial.pause.seconds() > kRedialSeconds) Connect(id);
  }
}

}  // namespace jaxcoll::tcp
