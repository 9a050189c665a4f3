"""A worker's connection to the coordinator."""

import contextlib
import os
import select
import socket
import threading
import time
import weakref
from collections.abc import Callable

from jaxcoll import _native
from jaxcoll._src.base.config import Address
from jaxcoll._src.runtime.elastic import messages, service
from jaxcoll._src.runtime.network import interfaces

_ASK_MILLISECONDS = 20  # For a later answer, the wake-up of one more thread is of no account.
_PEEK_BYTES = 256

_open: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


class Channel:
    """Both callbacks run on its thread, except in `ask`. `on_loss` gets the reason, and is last."""

    def __init__(
        self,
        connection: socket.socket,
        address: Address,
        timeout: float,
        on_message: Callable[["Channel", messages.Message], None],
        on_loss: Callable[["Channel", str], None],
    ) -> None:
        self.address = address
        self.route = interfaces.ends_of(connection)
        self.peer = Address(self.route[1], address.port)  # Needs no name server.
        self.timeout = timeout  # After so long a silence, the coordinator is lost.
        self._socket, self._on_message, self._on_loss = connection, on_message, on_loss
        self._sending = threading.Lock()
        self._is_closed = False
        self._reading = threading.Lock()  # For the next three.
        self._reader, self._silence = messages.Reader(), 0.0
        self._events = select.epoll()  # Unlike with poll, `ask` can keep the thread asleep.
        self._events.register(connection, select.EPOLLIN)
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(timeout)
        _open.add(connection)
        self._heartbeat = _native.Heartbeat(connection.fileno(), self._interval())
        self._thread = threading.Thread(target=self._read, name="jaxcoll-elastic", daemon=True)
        self._thread.start()

    def set_timeout(self, timeout: float) -> None:
        """Only from `on_message`."""
        self.timeout = timeout
        self._heartbeat.stop()
        self._heartbeat = _native.Heartbeat(self._socket.fileno(), self._interval())

    def send(self, message: messages.Message) -> None:
        """If that fails, the connection ends, and `on_loss` follows."""
        unsent = memoryview(messages.encode(message))
        with self._sending:
            try:
                while unsent:  # Unlike in sendall, the timeout begins anew with any progress.
                    unsent = unsent[self._socket.send(unsent, socket.MSG_NOSIGNAL) :]
            except OSError:
                self._shut(socket.SHUT_RDWR)

    def ask(self, message: messages.Message, *, usual_answer: messages.Message) -> None:
        """Sends it. If the usual answer comes next and soon, the caller's thread handles that.

        Every step waits for its vote's answer, and would otherwise wait for two threads to wake.
        """
        with self._reading:
            if self._events.closed:
                return
            self._events.modify(self._socket, 0)
            try:
                self.send(message)
                if self._take(messages.encode(usual_answer)):
                    self._on_message(self, usual_answer)
            finally:
                self._events.modify(self._socket, select.EPOLLIN)

    def close(self) -> None:
        self._is_closed = True
        self._shut(socket.SHUT_RDWR)
        if threading.current_thread() is not self._thread:
            self._thread.join(self.timeout)

    def _interval(self) -> float:
        return min(self.timeout / service.BEATS_PER_TIMEOUT, 0.5)

    def _shut(self, how: int) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(how)

    def _take(self, line: bytes) -> bool:
        """Reads only `line`, so that the thread finds all else, and the end of the connection."""
        if not (self._reader.is_between_messages and self._readable.poll(_ASK_MILLISECONDS)):
            return False
        with contextlib.suppress(OSError):
            data = self._socket.recv(_PEEK_BYTES, socket.MSG_PEEK)
            rest = data.lstrip(messages.HEARTBEAT)
            if rest.startswith(line):
                self._socket.recv(len(data) - len(rest) + len(line))
                self._silence = 0.0
                return True
        return False

    def _read(self) -> None:
        try:
            reason = self._read_until_lost()
        except (OSError, messages.Malformed) as error:
            reason = str(error) or "it sent what no jaxcoll of this version would"
        if not self._is_closed:
            self.send(messages.Reconnecting())
        self._heartbeat.stop()
        self._shut(socket.SHUT_RDWR)
        with self._reading, self._sending:
            self._events.close()
            self._socket.close()
        if not self._is_closed:
            self._on_loss(self, reason)

    def _read_until_lost(self) -> str:
        while self._silence < self.timeout:
            before, interval = time.monotonic(), self._interval()
            self._events.poll(interval, 1)
            with self._reading:
                if not self._readable.poll(0):
                    # If we were stopped, so perhaps was the whole job.
                    self._silence += min(time.monotonic() - before, 2 * interval)
                    continue
                if not (data := self._socket.recv(1 << 18)):
                    return "the connection was closed"
                self._silence = 0.0
                for message in self._reader.feed(data):
                    self._on_message(self, message)
        return f"it has been silent for {self.timeout:g} s"


def _close_in_child() -> None:
    """A data loader's process would hide its parent's death until the heartbeats are missed."""
    for connection in list(_open):
        connection.close()


os.register_at_fork(after_in_child=_close_in_child)
