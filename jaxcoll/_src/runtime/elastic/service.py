"""The coordinator of an elastic job: the sockets around `Membership`, and a fault server for each
generation. It does not import JAX.

A worker has one connection for its messages, and one for each generation's fault monitor. Only
those who have proved the secret are read.
"""

import contextlib
import dataclasses
import queue
import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterable
from typing import Protocol

from jaxcoll import _native
from jaxcoll._src.base.config import Settings
from jaxcoll._src.base.errors import JobError
from jaxcoll._src.base.failure import Failure, read_tag
from jaxcoll._src.runtime.coordinator import handshake
from jaxcoll._src.runtime.coordinator.connection import usable_files
from jaxcoll._src.runtime.elastic import messages
from jaxcoll._src.runtime.elastic.membership import Membership
from jaxcoll._src.runtime.faults import verdict_socket
from jaxcoll._src.runtime.network import auth, interfaces, protocol

BEATS_PER_TIMEOUT = 10
RECORD_SUFFIX = "-members"  # After the name of the node in ZooKeeper that says where we are.
_CHANNEL = 2  # Those of the fault monitors follow.
_MAX_UNSENT_BYTES = 4 * messages.MAX_LINE_BYTES
_FILES_PER_WORKER = 3  # Its own connection, and its monitors of two generations.
_MAX_TICK_SECONDS = 0.25
_FAREWELL_SECONDS = 2.0  # For the workers to read that the job has ended.
_MAX_REFUSALS_REPORTED = 32
_NOT_ELASTIC = "this worker came to an elastic job. Set JAXCOLL_ELASTIC=1 to join it."


def route(worker: int, generation: int | None = None) -> auth.Route:
    channel = _CHANNEL if generation is None else _CHANNEL + 1 + generation
    return auth.Route(worker, handshake.LISTENER_ID, channel)


class Lease(Protocol):
    """The right to coordinate a job that can have another coordinator."""

    record: messages.Record | None  # The previous coordinator's.
    abandoned_after: float  # Seconds, by when that one has surely stopped.

    def is_held(self) -> bool: ...

    def write(self, record: messages.Record) -> None:
        """Raises `JobError` if another coordinator has taken over."""


@dataclasses.dataclass(eq=False)
class _Client:
    id: int
    socket: socket.socket
    reader: messages.Reader = dataclasses.field(default_factory=messages.Reader)
    unsent: bytearray = dataclasses.field(default_factory=bytearray)
    is_blocked: bool = False


class Service:
    def __init__(
        self,
        listener: socket.socket,
        settings: Settings,
        *,
        lease: Lease | None = None,
        report: Callable[[str], None] = lambda words: None,
    ) -> None:
        self.report = report
        self._listener, self._settings, self._lease = listener, settings, lease
        self._selector = selectors.DefaultSelector()
        self._clients: dict[int, _Client] = {}
        self._arrivals: queue.SimpleQueue[tuple[socket.socket, auth.Route]] = queue.SimpleQueue()
        self._wake, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._selector.register(self._wake, selectors.EVENT_READ)
        self._faults: _FaultServer | None = None
        self._refused: set[str] = set()
        self._stop_because: str | None = None
        inherited = (lease.record, lease.abandoned_after) if lease else (None, 0.0)
        room = usable_files() // _FILES_PER_WORKER
        self._membership = Membership(
            self, settings, time.monotonic(), *inherited, max_workers=room
        )

    def run(self) -> messages.End:
        """Serves the job to its end. Raises `JobError` if the lease is lost."""
        key, id = handshake.key(self._settings), handshake.LISTENER_ID
        callbacks, founders = (self._arrive, self._note_refusal), self._settings.size or 0
        with auth.Listener(self._listener, key, id, *callbacks, expected=founders):
            self._serve(lambda: self._membership.end is not None)
        end = self._membership.end
        assert end is not None
        if end.is_failure and self._settings.launcher is not None:
            failure = read_tag(end.text) or Failure("error", ())
            verdict_socket.send(self._settings.launcher, failure)
        deadline = time.monotonic() + _FAREWELL_SECONDS
        self._serve(lambda: not self._clients or time.monotonic() > deadline)
        return end

    def stop(self, why: str) -> None:
        """Ends the job. A signal handler may call it."""
        self._stop_because = why

    def send(self, workers: Iterable[int], message: messages.Message) -> None:
        line = messages.encode(message)
        for client in filter(None, map(self._clients.get, workers)):
            self._write(client, line)

    def hang_up(self, worker: int) -> None:
        if client := self._clients.get(worker):
            self._close(client)

    def begin(self, record: messages.Record, hosts: list[str]) -> None:
        if self._lease:
            self._lease.write(record)
        if self._faults:
            self._faults.stop()
        self._faults = _FaultServer(record, hosts, self._settings.timeout)

    def _serve(self, is_finished: Callable[[], bool]) -> None:
        timeout = self._settings.heartbeat_timeout
        interval = min(timeout / BEATS_PER_TIMEOUT, _MAX_TICK_SECONDS)
        before = next_tick = time.monotonic()
        while not is_finished():
            events = self._selector.select(max(next_tick - time.monotonic(), 0))
            if self._lease and not self._lease.is_held():
                raise JobError("the coordinator has lost its place in ZooKeeper.")
            now = time.monotonic()
            self._membership.advance(now, was_paused=now - before > timeout / 2)
            before = now
            with self._membership.batch():
                for ready, mask in events:
                    if (client := ready.data) is None:
                        self._admit()
                    elif client.socket.fileno() >= 0:  # Unless it has just been replaced.
                        self._serve_client(client, mask)
            if now >= next_tick:
                next_tick = now + interval
                self._tick()

    def _tick(self) -> None:
        if self._stop_because is not None:
            self._membership.stop(self._stop_because)
        self._membership.tick()
        for client in self._clients.values():
            if not client.unsent:  # A stopped worker's queue must not grow.
                self._write(client, messages.HEARTBEAT)

    def _arrive(self, connection: socket.socket, route: auth.Route) -> None:
        self._arrivals.put((connection, route))
        with contextlib.suppress(BlockingIOError):
            self._waker.send(b".")

    def _note_refusal(self, host: str) -> None:
        # Strangers must not be able to fill the output, and so to block us.
        if host not in self._refused and len(self._refused) < _MAX_REFUSALS_REPORTED:
            self._refused.add(host)
            self.report(f"refused a process at {host}, which does not have the job's secret")

    def _admit(self) -> None:
        self._wake.recv(4096)
        while not self._arrivals.empty():
            connection, route = self._arrivals.get()
            if route.channel == handshake.JOIN_CHANNEL:
                with connection, contextlib.suppress(OSError):
                    connection.send(protocol.encode_error(_NOT_ELASTIC) + b"\n")
            elif route.channel != _CHANNEL:
                if not (self._faults and self._faults.add(connection, route)):
                    connection.close()
            elif len(self._clients) >= 2 * messages.MAX_WORKERS:
                connection.close()
            else:
                if former := self._clients.get(route.source):  # The worker has given up on it.
                    self._close(former)
                client = self._clients[route.source] = _Client(route.source, connection)
                self._selector.register(connection, selectors.EVENT_READ, client)

    def _serve_client(self, client: _Client, mask: int) -> None:
        if mask & selectors.EVENT_WRITE:
            self._write(client, b"")
        try:
            if not (data := client.socket.recv(1 << 18)):
                raise ConnectionError
            self._membership.hear(client.id)
            for message in client.reader.feed(data):
                self._membership.handle(client.id, message)
        except BlockingIOError:
            pass
        except (ConnectionError, messages.Malformed):
            self._close(client)
            self._membership.disconnect(client.id)
        except OSError:  # TCP has given up on its host. The worker is only silent, and may return.
            self._close(client)

    def _write(self, client: _Client, data: bytes) -> None:
        client.unsent += data
        try:
            del client.unsent[: client.socket.send(client.unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            if len(client.unsent) > _MAX_UNSENT_BYTES:
                client.unsent.clear()
                with contextlib.suppress(OSError):
                    client.socket.shutdown(socket.SHUT_RDWR)
        except OSError:  # Reading finds the end, after the worker's last messages.
            client.unsent.clear()
        if client.is_blocked != bool(client.unsent):
            client.is_blocked = bool(client.unsent)
            mask = selectors.EVENT_READ | selectors.EVENT_WRITE * client.is_blocked
            self._selector.modify(client.socket, mask, client)

    def _close(self, client: _Client) -> None:
        del self._clients[client.id]
        self._selector.unregister(client.socket)
        client.socket.close()


class _FaultServer:
    """Finds calls that differ or time out, as in a fixed job. It starts once all have connected."""

    def __init__(self, record: messages.Record, hosts: list[str], timeout: float) -> None:
        self._record, self._hosts, self._timeout = record, hosts, timeout
        self._awaited = set(record.workers)
        self._sockets: dict[int, socket.socket] = {}
        self._server: _native.FaultServer | None = None

    def add(self, connection: socket.socket, route: auth.Route) -> bool:
        if (
            route.channel != _CHANNEL + 1 + self._record.generation
            or route.source not in self._awaited
        ):
            return False
        self._awaited.remove(route.source)
        self._sockets[route.source] = connection
        if not self._awaited:
            sockets = [self._sockets.pop(id) for id in self._record.workers]
            ranks = [(_is_remote(each), each.detach()) for each in sockets]
            self._server = _native.FaultServer(
                [(fd, remote) for remote, fd in ranks], self._hosts, self._timeout, lambda _: None
            )
            threading.Thread(target=self._server.run, name="jaxcoll-faults", daemon=True).start()
        return True

    def stop(self) -> None:
        for connection in self._sockets.values():
            connection.close()
        if self._server:
            self._server.stop()


def _is_remote(connection: socket.socket) -> bool:
    try:
        return not interfaces.stays_on_host(*interfaces.ends_of(connection))
    except OSError:  # It has ended already.
        return True
