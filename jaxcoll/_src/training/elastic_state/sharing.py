"""Sends one member's state to others, through the engine."""

import collections
import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxcoll._src.base.errors import JobError
from jaxcoll._src.core import user_call
from jaxcoll._src.core.process_group import Group
from jaxcoll._src.ops.permute import broadcast
from jaxcoll._src.runtime import world
from jaxcoll._src.training.elastic_state import packing
from jaxcoll._src.training.elastic_state.outline import Outline

# Each length compiles a program, so there are two: for small states and descriptions, and the rest.
_SHORT_BYTES, _LONG_BYTES = 64 << 10, 4 << 20
_IN_FLIGHT = 4  # Chunks, so that the link stays busy while both ends copy and check.


def transfer(
    state: Any,
    outline: Outline,
    donor: int,
    receivers: Sequence[int],
    *,
    keep_residuals: bool = False,
) -> Any:
    """Gives the `receivers` the state of `donor`, with residuals of zero. Others return at once.

    `outline` is that of the state which this worker started with. After an error, a receiver's
    `state` may be partly overwritten.

    `keep_residuals` is for the first workers. Each keeps what a checkpoint holds of it alone: its
    residuals and accumulated gradients, and with `local_steps` its whole state.
    """
    rank = world.current().rank
    if not receivers or rank not in (donor, *receivers):
        return state
    with user_call.describe("elastic.run", arguments="sending the state"):
        stream = _Stream(Group([donor, *receivers]))
        if rank == donor:
            _send(stream, state, outline, keep_residuals)
            return state
        header = json.loads(stream.receive_text())
        if outline.to_json() != header["now"]:
            outline.check(header["at first"])
        arrays = list(packing.allocate(header["state"]))
        stream.receive([packing.on_host(array) for array in arrays])
    if keep_residuals and packing.has_own_model(state, header["progress"]):
        return state
    return packing.build(header["state"], iter(arrays), state)


def checksum_of(state: Any) -> int:
    """Of all that `transfer` would give a newcomer."""
    description, arrays = packing.describe(state, (), keep_residuals=False)
    return packing.checksum([np.frombuffer(json.dumps(description).encode(), np.uint8), arrays])


def _send(stream: "_Stream", state: Any, outline: Outline, keep_residuals: bool) -> None:
    description, arrays = packing.describe(state, outline.originals, keep_residuals)
    outlines = {"at first": outline.to_json(), "now": Outline.of(state).to_json()}
    progress = packing.progress(state) if keep_residuals else None
    stream.send_text(json.dumps({"state": description, "progress": progress, **outlines}).encode())
    stream.send(map(packing.on_host, arrays), sum(array.nbytes for array in arrays))


class _Stream:
    """Bytes from the first member of a group to the rest. Each message ends with its CRC-32."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._cpu = jax.local_devices(backend="cpu")[0]

    def send_text(self, text: bytes) -> None:
        self.send([np.frombuffer(len(text).to_bytes(8, "little"), np.uint8)], 8)
        self.send([np.frombuffer(text, np.uint8)], len(text))

    def receive_text(self) -> bytes:
        length = np.empty(8, np.uint8)
        self.receive([length])
        text = np.empty(int.from_bytes(length.tobytes(), "little"), np.uint8)
        self.receive([text])
        return text.tobytes()

    def send(self, parts: Iterable[np.ndarray], size: int) -> None:
        source = _Cursor(_with_checksum(parts))
        chunks = (source.read(length) for length in _lengths(size + 4))
        collections.deque(self._broadcast(jax.device_put(x, self._cpu) for x in chunks), 0)

    def receive(self, parts: Sequence[np.ndarray]) -> None:
        size, checksum, theirs = sum(map(len, parts)), 0, np.empty(4, np.uint8)
        lengths, sink = _lengths(size + 4), _Cursor([*parts, theirs])
        blanks = {n: jax.device_put(np.zeros(n, np.uint8), self._cpu) for n in set(lengths)}
        for chunk in self._broadcast(blanks[length] for length in lengths):
            for piece in sink.write(chunk):
                if piece.base is not theirs:
                    checksum = zlib.crc32(piece.data, checksum)
        if checksum != int.from_bytes(theirs.tobytes(), "little"):
            raise JobError(
                f"the state from rank {self._group.ranks[0]} arrived damaged: its checksum is "
                "wrong. Check the memory of both hosts and the network between them."
            )

    def _broadcast(self, chunks: Iterable[jax.Array]) -> Iterator[np.ndarray]:
        in_flight: collections.deque[jax.Array] = collections.deque()
        for chunk in chunks:
            in_flight.append(broadcast(chunk, group=self._group))
            if len(in_flight) > _IN_FLIGHT:
                yield np.asarray(in_flight.popleft())
        while in_flight:
            yield np.asarray(in_flight.popleft())


def _lengths(size: int) -> list[int]:
    """Of the chunks for so many bytes. Padding would cost time on a slow link."""
    long, rest = divmod(size, _LONG_BYTES)
    return [_LONG_BYTES] * long + [_SHORT_BYTES] * -(-rest // _SHORT_BYTES)


def _with_checksum(parts: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    checksum = 0
    for part in parts:
        for start in range(0, len(part), _LONG_BYTES):
            piece = part[start : start + _LONG_BYTES]
            checksum = zlib.crc32(piece.data, checksum)
            yield piece
    yield np.frombuffer(checksum.to_bytes(4, "little"), np.uint8)


class _Cursor:
    """A place in arrays of bytes that lie end to end."""

    def __init__(self, parts: Iterable[np.ndarray]) -> None:
        self._parts = iter(parts)
        self._rest = np.empty(0, np.uint8)

    def read(self, length: int) -> np.ndarray:
        """Padded with zeros after the end."""
        chunk = packing.aligned_bytes(length)
        end = 0
        for start, piece in self._advance(length):
            end = start + len(piece)
            chunk[start:end] = piece
        chunk[end:] = 0
        return chunk

    def write(self, chunk: np.ndarray) -> Iterator[np.ndarray]:
        """Gives the pieces that it has filled."""
        for start, piece in self._advance(len(chunk)):
            piece[:] = chunk[start : start + len(piece)]
            yield piece

    def _advance(self, length: int) -> Iterator[tuple[int, np.ndarray]]:
        start = 0
        while start < length:
            while not len(self._rest):
                if (part := next(self._parts, None)) is None:
                    return
                self._rest = part
            piece, self._rest = self._rest[: length - start], self._rest[length - start :]
            yield start, piece
            start += len(piece)
