"""Small values that ranks pass each other while engines start."""

import collections
import itertools
import json
import os
import struct
import time
import zlib
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol, TypeVar

from jaxcoll._src.base.config import Settings
from jaxcoll._src.base.errors import JaxcollError, JobError, tag
from jaxcoll._src.base.naming import name_ranks
from jaxcoll._src.runtime.network import protocol, secret

# Waits are cut into slices, between which Python sees Ctrl-C and we see a rank's death.
_SLICE_SECONDS = 0.1
# A rank asks for a table piece by piece, so the server holds at most one piece for each rank.
_PIECE_BYTES = 32 << 10
_MORE, _LAST, _ERROR = b"+", b".", b"!"  # The first byte of a piece.
_T = TypeVar("_T")


class Store(Protocol):
    def put(self, key: str, value: bytes) -> None:
        """Publishes `value`. A key is written once in a world."""

    def get(self, key: str, *, rank: int) -> bytes:
        """Waits, up to the start timeout, for the value that `rank` puts under `key`."""

    def exchange(self, name: str, value: bytes) -> list[bytes]:
        """Gives every rank's `value`, by rank. All ranks call it, as often as each other."""


class LocalStore:
    """The store of a job of one process."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}

    def put(self, key: str, value: bytes) -> None:
        self._values[key] = value

    def get(self, key: str, *, rank: int) -> bytes:
        if key not in self._values:
            raise JobError(f"rank {rank}, the only process, read {key!r} before it was put.")
        return self._values[key]

    def exchange(self, name: str, value: bytes) -> list[bytes]:
        return [value]


class Client(Protocol):
    """A connection to the server that holds the values, as in xla_ffi/fault/monitor.h.

    A method that takes `seconds` gives None if they pass.
    """

    @property
    def coordinator(self) -> str: ...

    def put(self, key: str, value: bytes, /) -> None: ...

    def get(self, key: str, seconds: float, /) -> bytes | None: ...

    def offer(self, key: str, value: bytes, /) -> None: ...

    def take_offers(self, key: str, seconds: float, /) -> list[bytes] | None:
        """On rank 0: every rank's offer, by rank."""

    def absent(self, key: str, seconds: float, /) -> Collection[int] | None:
        """The ranks that have made no offer."""


class SharedStore:
    """The store of several processes.

    In an exchange, only rank 0 reads the ranks' values. It puts them as one compressed table, so
    each other rank sends one value and receives one, which is tiny where the ranks agree.

    `reason_to_stop` is given the step that waits, and gives the error that should end the wait.
    """

    def __init__(
        self,
        client: Client,
        settings: Settings,
        reason_to_stop: Callable[[str], JaxcollError | None],
    ) -> None:
        assert settings.rank is not None and settings.size is not None
        self.hosts: Sequence[str] = ()  # For errors, once the ranks have told each other.
        self._client = client
        self._rank, self._size = settings.rank, settings.size
        self._timeout = settings.start_timeout
        self._reason_to_stop = reason_to_stop
        self._rounds: collections.Counter[str] = collections.Counter()

    def agree_on_key(self, settings: Settings) -> bytes:
        """Gives a key that no other job or generation has."""
        if self._rank == 0:
            self.put("nonce", os.urandom(32))
        return secret.derive(secret.load(settings), "job", self.get("nonce", rank=0).hex())

    def put(self, key: str, value: bytes) -> None:
        self._client.put(f"value/{key}", value)

    def get(self, key: str, *, rank: int) -> bytes:
        return self._wait(self._client.get, f"value/{key}", key, rank)

    def exchange(self, name: str, value: bytes) -> list[bytes]:
        self._rounds[name] += 1
        key = f"exchange/{name}/{self._rounds[name]}"
        # Asked for first, the table comes before the news of any rank that ends once it has it.
        self._client.get(f"{key}/0", 0)
        self._client.offer(key, value)
        if self._rank == 0:
            self._publish(key, name)
        table = b""
        for number in itertools.count():
            piece = self._wait(self._client.get, f"{key}/{number}", name, 0, offers=key)
            kind, body = piece[:1], piece[1:]
            if kind == _ERROR:
                raise JobError(body.decode())
            table += body
            if kind == _LAST:
                break
        return self._unpack(table)

    def exchange_json(self, name: str, value: object) -> list[Any]:
        return json.loads(b"[%s]" % b",".join(self.exchange(name, json.dumps(value).encode())))

    def close(self) -> None:
        """Lets go of the connection, which would otherwise last until a garbage collection."""
        del self._client

    def _publish(self, key: str, step: str) -> None:
        try:
            values = self._wait(self._client.take_offers, key, step, 0, offers=key)
        except JobError as error:
            if self._reason_to_stop(step) is None:  # Or the others have heard already.
                self._client.put(f"{key}/0", _ERROR + error.args[0].encode(errors="replace"))
            raise
        table = zlib.compress(struct.pack(f"<{self._size}I", *map(len, values)) + b"".join(values))
        for number, start in enumerate(range(0, len(table), _PIECE_BYTES)):
            end = start + _PIECE_BYTES
            kind = _MORE if end < len(table) else _LAST
            self._client.put(f"{key}/{number}", kind + table[start:end])

    def _unpack(self, table: bytes) -> list[bytes]:
        data = zlib.decompress(table)
        lengths = struct.unpack_from(f"<{self._size}I", data)
        bounds = itertools.accumulate(lengths, initial=4 * self._size)
        return [data[start:end] for start, end in itertools.pairwise(bounds)]

    def _wait(
        self,
        fetch: Callable[[str, float], _T | None],
        key: str,
        step: str,
        writer: int,
        offers: str | None = None,
    ) -> _T:
        """For what `writer` sends, perhaps only once all ranks have made their `offers`."""
        deadline = time.monotonic() + self._timeout
        missing: Collection[int] | None = None
        while True:
            # Read first: a rank may put its value and then end.
            fault = self._reason_to_stop(f"the start-up step {step!r}")
            is_late = time.monotonic() > deadline
            if is_late and not fault:
                missing = self._client.absent(offers or key, protocol.QUIET_SECONDS)
                fault = self._reason_to_stop(f"the start-up step {step!r}")
            if (value := fetch(key, 0 if fault or is_late else _SLICE_SECONDS)) is not None:
                return value
            if fault:
                raise fault
            if is_late and missing is None:
                raise coordinator_is_silent(self._client.coordinator)
            if is_late:
                late = missing if offers and missing else [writer]
                raise JobError(
                    f"{name_ranks(late, self.hosts)} did not reach the start-up step {step!r} "
                    f"within {self._timeout:g} s. Call jaxcoll.init() on every rank, or raise "
                    "JAXCOLL_START_TIMEOUT." + tag("timeout", late)
                )


def coordinator_is_silent(address: object) -> JobError:
    return JobError(
        f"the coordinator at {address} stopped answering while the job was starting. Check that it "
        "is not stopped, and that its host is up and can be reached." + tag("coordinator")
    )
