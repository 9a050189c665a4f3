"""TCP ports that serve only those who prove a key, and connections to them.

The handshake is that of xla_ffi/auth/handshake.h, so either end may be native. The launcher's agent
has no native module, and imports this without JAX.
"""

import contextlib
import dataclasses
import errno
import hmac
import os
import selectors
import socket
import struct
import threading
import time
from collections.abc import Callable
from typing import NamedTuple, Self

HANDSHAKE_SECONDS = 10.0
MAX_UNPROVEN = 128  # Connections in each of the handshake's two steps. One more closes the oldest.
BACKLOG = 1 << 20  # The kernel lowers it to its limit. SOMAXCONN is only 128 in some Pythons.

_PROTOCOL = b"jaxcoll\x01"
_HELLO = struct.Struct("<8s3Q32s")  # The protocol, the route and a nonce. Their MAC follows.
_MAC_BYTES = 32
_HELLO_LABEL, _CONNECTOR_LABEL, _LISTENER_LABEL = range(3)
# In place of the challenge, so that a worker can tell a wrong secret from a port that is not up.
_WRONG_KEY = b"jaxcoll: the keys differ".ljust(_MAC_BYTES)
_MAX_ATTEMPTS = 8
_TICK_SECONDS = 0.1


class Route(NamedTuple):
    """All three are under the MAC."""

    source: int = 0
    target: int = 0  # The listener's id.
    channel: int = 0


class WrongKey(ConnectionError):
    """The listener is one of the kind that we asked for, but has another key."""


class _Closed(ConnectionError):
    pass


def listen(host: str, ports: tuple[int, int] | None) -> socket.socket:
    """On the first free port of the range. Without one, the kernel chooses."""
    first, last = ports or (0, 0)
    for port in range(first, last + 1):
        try:
            return socket.create_server(
                (host, port),
                family=socket.AF_INET6 if ":" in host else socket.AF_INET,
                backlog=BACKLOG,
                dualstack_ipv6=host == "::" and socket.has_dualstack_ipv6(),
            )
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise OSError(errno.EADDRINUSE, f"every port from {first} to {last} is in use")


def connect(
    address: tuple[str, int],
    key: bytes,
    route: Route,
    seconds: float,
    *,
    connect_seconds: float | None = None,
) -> socket.socket:
    """Gives a connection on which both ends have proven `key`, or raises OSError."""
    deadline = time.monotonic() + seconds
    for _ in range(_MAX_ATTEMPTS):  # A listener drops slow connectors while strangers crowd in.
        with contextlib.ExitStack() as on_failure, contextlib.suppress(_Closed):
            connection = on_failure.enter_context(
                socket.create_connection(address, connect_seconds or _left(deadline))
            )
            # While nothing listens on a local port, TCP can connect that port to itself.
            if connection.getsockname() == _peer_of(connection):
                raise ConnectionRefusedError(errno.ECONNREFUSED, "nothing listens there")
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            _prove(connection, key, route, deadline)
            on_failure.pop_all()
            return connection
    raise ConnectionError("what listens there hangs up")


def _prove(connection: socket.socket, key: bytes, route: Route, deadline: float) -> None:
    hello = _HELLO.pack(_PROTOCOL, *route, os.urandom(32))
    challenge = _ask(connection, hello + _sign(key, _HELLO_LABEL, hello), deadline)
    if challenge == _WRONG_KEY:
        raise WrongKey("what listens there has another secret")
    proof = _ask(connection, _sign(key, _CONNECTOR_LABEL, hello, challenge), deadline)
    if not hmac.compare_digest(proof, _sign(key, _LISTENER_LABEL, hello, challenge)):
        raise ConnectionError("another program answers there")


def _ask(connection: socket.socket, message: bytes, deadline: float) -> bytes:
    answer = b""
    try:
        connection.sendall(message)
        while len(answer) < _MAC_BYTES:
            connection.settimeout(_left(deadline))
            if not (more := connection.recv(_MAC_BYTES - len(answer))):
                raise _Closed
            answer += more
    except TimeoutError:
        raise TimeoutError("what listens there does not answer") from None
    except ConnectionError:
        raise _Closed from None
    return answer


def _peer_of(connection: socket.socket) -> object:
    try:
        return connection.getpeername()
    except OSError:  # It has been reset already.
        raise _Closed from None


def _left(deadline: float) -> float:
    return max(deadline - time.monotonic(), 1e-3)


def _sign(key: bytes, label: int, hello: bytes, challenge: bytes = bytes(32)) -> bytes:
    return hmac.digest(key, struct.pack("<Q", label) + hello + challenge, "sha256")


@dataclasses.dataclass(eq=False)
class _Client:
    connection: socket.socket
    host: str
    deadline: float
    received: bytes = b""
    hello: bytes = b""  # Once it has been challenged.
    challenge: bytes = b""


class Listener:
    """Takes over a listening socket, and answers it from a thread of its own until `close`.

    That thread calls `on_accept` with each proven connection, which does not block, and
    `on_refusal` with the address of a connector that has another key. Neither may wait.

    `expected` connectors may all come at once, and so add to the limit on unproven connections.
    """

    def __init__(
        self,
        listener: socket.socket,
        key: bytes,
        target: int,
        on_accept: Callable[[socket.socket, Route], object],
        on_refusal: Callable[[str], object] = lambda host: None,
        *,
        expected: int = 0,
    ) -> None:
        self.port: int = listener.getsockname()[1]
        self._listener, self._key, self._target = listener, key, target
        self._on_accept, self._on_refusal = on_accept, on_refusal
        self._max_unproven = MAX_UNPROVEN + expected
        # Apart, so that silent connections cannot crowd out one that has sent a true hello.
        self._silent: dict[_Client, _Client] = {}
        self._challenged: dict[bytes, _Client] = {}  # By its hello.
        self._is_closed = False
        self._stop = os.eventfd(0)
        self._selector = selectors.DefaultSelector()
        listener.setblocking(False)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Clients inherit it.
        self._selector.register(self._stop, selectors.EVENT_READ)
        self._selector.register(listener, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._run, name="jaxcoll-listener", daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the port. It does not wait for any peer."""
        if self._is_closed:
            return
        self._is_closed = True
        os.eventfd_write(self._stop, 1)
        self._thread.join()
        for client in self._clients():
            client.connection.close()
        self._selector.close()
        self._listener.close()
        os.close(self._stop)

    def _clients(self) -> list[_Client]:
        return [*self._silent.values(), *self._challenged.values()]

    def _run(self) -> None:
        next_tick = 0.0
        while True:
            timeout = _TICK_SECONDS if self._silent or self._challenged else None
            ready = {key.fileobj: key.data for key, _ in self._selector.select(timeout)}
            if self._stop in ready:
                return
            for client in filter(None, ready.values()):
                if client.connection.fileno() >= 0:  # Unless it has just been crowded out.
                    self._serve(client)
            if self._listener in ready:
                self._accept()
            if (now := time.monotonic()) >= next_tick:
                next_tick = now + _TICK_SECONDS
                for client in self._clients():
                    if client.deadline < now:
                        self._drop(client)

    def _accept(self) -> None:
        # Few at a time, so that each client is polled several times before it is the oldest.
        for _ in range(MAX_UNPROVEN // 8):
            try:
                connection, address = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # There is no descriptor to spare.
                if self._silent:
                    self._drop(next(iter(self._silent)))
                else:
                    time.sleep(_TICK_SECONDS)
                return
            connection.setblocking(False)
            client = _Client(connection, address[0], time.monotonic() + HANDSHAKE_SECONDS)
            self._selector.register(connection, selectors.EVENT_READ, client)
            self._silent[client] = client
            if len(self._silent) > self._max_unproven:
                self._drop(next(iter(self._silent)))

    def _serve(self, client: _Client) -> None:
        size = _MAC_BYTES if client.hello else _HELLO.size + _MAC_BYTES
        try:
            if not (more := client.connection.recv(size - len(client.received))):
                raise _Closed
            client.received += more
            if len(client.received) < size:
                return
            if not client.hello:
                self._challenge(client)
                return
            self._answer_proof(client)
        except BlockingIOError:
            return
        except OSError:
            self._drop(client)
            return
        self._forget(client)
        self._on_accept(client.connection, Route(*_HELLO.unpack(client.hello)[1:4]))

    def _challenge(self, client: _Client) -> None:
        hello, mac = client.received[: _HELLO.size], client.received[_HELLO.size :]
        protocol, _, target, _, _ = _HELLO.unpack(hello)
        if protocol != _PROTOCOL or target != self._target or hello in self._challenged:
            raise _Closed
        if not hmac.compare_digest(mac, _sign(self._key, _HELLO_LABEL, hello)):
            self._on_refusal(client.host)
            client.connection.send(_WRONG_KEY)
            raise _Closed
        client.received, client.hello, client.challenge = b"", hello, os.urandom(32)
        self._challenged[hello] = self._silent.pop(client)
        if len(self._challenged) > self._max_unproven:
            self._drop(next(iter(self._challenged.values())))
        client.connection.send(client.challenge)  # A new socket has room for the whole handshake.

    def _answer_proof(self, client: _Client) -> None:
        theirs, ours = (
            _sign(self._key, label, client.hello, client.challenge)
            for label in (_CONNECTOR_LABEL, _LISTENER_LABEL)
        )
        if not hmac.compare_digest(client.received, theirs):
            raise _Closed
        client.connection.send(ours)

    def _forget(self, client: _Client) -> None:
        self._selector.unregister(client.connection)
        self._silent.pop(client, None)
        self._challenged.pop(client.hello, None)

    def _drop(self, client: _Client) -> None:
        self._forget(client)
        client.connection.close()
