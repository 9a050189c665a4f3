"""A connection to the coordinator, until the job starts. Sending never blocks or drops a byte."""

import asyncio
import contextlib
import resource
import socket
from typing import Self, cast

from jaxcoll._src.runtime.coordinator.handshake import Hello
from jaxcoll._src.runtime.network import interfaces, protocol

_FLUSH_SECONDS = 5.0
_SPARE_FILES = 64


class Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.worker: Hello | None = None  # None until it is admitted.
        self.rank: int | None = None  # None until all have come.
        self.remote = False  # Whether it is on another host.
        ours, theirs = writer.get_extra_info("sockname"), writer.get_extra_info("peername")
        if isinstance(theirs, tuple):  # The worker that started us has a Unix socket.
            self.remote = not interfaces.stays_on_host(ours[0], theirs[0])

    @classmethod
    async def over(cls, connection: socket.socket) -> Self:
        return cls(*await asyncio.open_connection(sock=connection, limit=protocol.MAX_LINE_BYTES))

    @property
    def known_ranks(self) -> list[int]:
        """The rank that it was given or has claimed, if any."""
        claimed = self.worker.rank if self.worker else None
        return [rank for rank in (self.rank, claimed) if rank is not None][:1]

    def send(self, line: bytes) -> None:
        if not self._writer.is_closing():  # A client that is gone shows in `read_line`.
            self._writer.write(line + b"\n")

    async def read_line(self) -> bytes | None:
        """Gives None if the connection has ended, or the line is beyond the reader's limit."""
        try:
            return (await self._reader.readuntil(b"\n"))[:-1]
        except (OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            return None

    def stop_reading(self) -> None:
        cast(asyncio.Transport, self._writer.transport).pause_reading()

    def copy_socket(self) -> socket.socket:
        """The copy keeps the connection open after `close`."""
        return self._writer.get_extra_info("socket").dup()

    def abort(self) -> None:
        self._writer.transport.abort()

    async def close(self) -> None:
        """Returns once all that was sent has been written, or a few seconds have passed."""
        self._writer.close()
        try:
            await asyncio.wait_for(self._writer.wait_closed(), _FLUSH_SECONDS)
        except OSError:
            self.abort()

    def __str__(self) -> str:
        if self.worker and self.rank is not None:
            return f"rank {self.rank} ({self.worker.host})"
        return str(self.worker or "a worker")


def allow_many_files() -> None:
    """The usual limit is 1,024."""
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))


def usable_files() -> int:
    """How many sockets a coordinator may have for its workers. Linux always has a limit."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_FILES
