#include "auth/listener.h"

#include <netinet/in.h>
#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <vector>

namespace jaxcoll::auth {
namespace {

constexpr int kTickMilliseconds = 50;
// The kernel lowers it to its own limit. SOMAXCONN is only 128 in the headers of old systems.
constexpr int kBacklog = 1 << 20;

Status CannotListen(const Address& address, const std::string& reason) {
  return Status::Error("could not listen on " + address.host() + ": " + reason + ".");
}

Status Listen(const ListenerOptions& options, Socket* socket) {
  const auto [first, last] = options.ports;
  Address address = options.address;
  for (int port = first; port <= last; ++port) {
    *socket = OpenTcpSocket(address, options.configure);
    if (!socket->is_open()) return CannotListen(address, DescribeError(errno));
    const int on = 1, off = 0;
    // The last job's connections hold its port for a minute.
    if (port != 0) setsockopt(socket->fd(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
    setsockopt(socket->fd(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof(off));
    address.set_port(port);
    if (bind(socket->fd(), address.get(), address.size()) == 0 &&
        listen(socket->fd(), kBacklog) == 0) {
      return {};
    }
    if (errno != EADDRINUSE || port == 0) return CannotListen(address, DescribeError(errno));
  }
  return CannotListen(address, "every port from " + std::to_string(first) + " to " +
                                   std::to_string(last) + " is in use. Widen JAXCOLL_PORT_RANGE");
}

}  // namespace

Status Listener::Open(ListenerOptions options, OnAccept on_accept,
                      std::unique_ptr<Listener>* listener) {
  Socket socket;
  JAXCOLL_TRY(Listen(options, &socket));
  std::unique_ptr<Listener> opened(new Listener(options, std::move(on_accept), std::move(socket)));
  if (!opened->stop_.is_open()) return CannotListen(options.address, DescribeError(errno));
  opened->thread_ = std::thread(&Listener::Run, opened.get());
  *listener = std::move(opened);
  return {};
}

Listener::Listener(ListenerOptions options, OnAccept on_accept, Socket socket)
    : options_(std::move(options)),
      on_accept_(std::move(on_accept)),
      socket_(std::move(socket)),
      stop_(eventfd(0, EFD_CLOEXEC)) {}

Listener::~Listener() {
  if (!thread_.joinable()) return;
  eventfd_write(stop_.fd(), 1);
  thread_.join();
  shutdown(socket_.fd(), SHUT_RDWR);  // A forked child may hold a copy.
}

void Listener::Run() {
  std::vector<pollfd> events;
  for (bool can_accept = true;;) {
    events = {{stop_.fd(), POLLIN, 0}, {can_accept ? socket_.fd() : -1, POLLIN, 0}};
    for (const Client& client : clients_) events.push_back({client.socket.fd(), POLLIN, 0});
    const int timeout = clients_.empty() && can_accept ? -1 : kTickMilliseconds;
    if (poll(events.data(), events.size(), timeout) < 0 && errno == EINTR) continue;
    if (events[0].revents != 0) return;

    const pollfd* event = events.data() + 2;
    for (auto client = clients_.begin(); client != clients_.end();) {
      const bool goes_on = ((event++)->revents == 0 || Serve(*client)) &&
                           client->age.seconds() < options_.handshake_seconds;
      client = goes_on ? std::next(client) : clients_.erase(client);
    }
    can_accept = events[1].revents == 0 || Accept();
  }
}

bool Listener::Accept() {
  // Few at a time, so that each client is polled several times before it is the oldest.
  for (size_t count = 0; count < kMaxStrangers / 4; ++count) {
    Socket socket(accept4(socket_.fd(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (!socket.is_open()) return errno == EAGAIN || errno == ECONNABORTED || DropStrangerBeyond(0);
    if (Client client{std::move(socket)}; Serve(client)) clients_.push_back(std::move(client));
    DropStrangerBeyond(kMaxStrangers);
  }
  return true;
}

bool Listener::DropStrangerBeyond(size_t limit) {
  const size_t strangers = std::ranges::count(clients_, false, &Client::is_challenged);
  if (strangers <= limit) return false;
  clients_.erase(std::ranges::find(clients_, false, &Client::is_challenged));
  return true;
}

bool Listener::Serve(Client& client) {
  using State = MessageReader::State;
  const int fd = client.socket.fd();
  const State state = client.is_challenged ? client.reader.Read(fd, &client.proof)
                                           : client.reader.Read(fd, &client.hello);
  if (state != State::kWhole) return state == State::kPartial;

  if (!client.is_challenged) {
    const auto is_replayed = [&](const Client& other) {
      return other.is_challenged && other.hello.nonce == client.hello.nonce;
    };
    if (!IsGenuine(options_.key, options_.id, client.hello) ||
        std::ranges::any_of(clients_, is_replayed)) {
      return false;
    }
    client.is_challenged = true;
    client.challenge = MakeNonce();
    return WriteMessage(fd, &client.challenge, sizeof(Nonce));
  }

  const auto prove = [&](Speaker speaker) {
    return Prove(options_.key, speaker, client.hello, client.challenge);
  };
  if (AreEqual(client.proof, prove(Speaker::kConnector)) &&
      WriteMessage(fd, prove(Speaker::kListener).data(), sizeof(Digest))) {
    on_accept_(std::move(client.socket), client.hello.route);
  }
  return false;
}

}  // namespace jaxcoll::auth
