"""What the workers and the coordinator of an elastic job say to each other, once both have proved
the secret.

A message is one line of JSON. A zero byte, anywhere, is a heartbeat.

    worker: Hello                      coordinator: Welcome
    worker: Ready                      coordinator, once the members have all said so: Start
    workers: Vote, for each step       coordinator: Commit, or Abort, and then workers: Ready

Raise VERSION in network/protocol.py with any change.
"""

import dataclasses
import functools
import json
import math
import types
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

HEARTBEAT = b"\0"
MAX_WORKERS = 4096
MAX_LINE_BYTES = 16 << 20
MAX_TEXT_LENGTH = 4096

Text = typing.NewType("Text", str)  # Is shown to the user. A plain str may be long.


class Malformed(ValueError):
    """No jaxcoll of this version wrote the line."""


class Mark(NamedTuple):
    """Names a state. A generation tries each step once, so two states never share a mark."""

    generation: int  # In which it came to be.
    run: int  # Counts the program's calls of elastic.run(), from 1.
    steps: int  # In that call.


class Message:
    pass


_Check = Callable[[Any], Any]  # Gives the field for a value from JSON, or raises `Malformed`.
_KINDS: dict[str, type[Message]] = {}
_M = typing.TypeVar("_M", bound=Message)


@typing.dataclass_transform(frozen_default=True)
def _message(kind: type[_M]) -> type[_M]:
    _KINDS[kind.__name__] = kind
    return dataclasses.dataclass(frozen=True)(kind)


# From a worker.


@_message
class Hello(Message):
    job: Text  # Tells apart jobs that are given one address.
    instance: Text  # From `Welcome`, if this worker holds a state. Otherwise empty.
    host: Text
    host_id: Text
    rack: Text
    rank: int | None  # Only orders the founders.
    size: int | None
    facts: dict[Text, Text]


@_message
class Ready(Message):
    """It has closed its world, and waits for the next."""

    run: int  # 0 in init().
    mark: Mark | None  # Of its last good state.
    candidate: Mark | None  # Of a state for which it has voted, and heard no decision.
    fault: Text  # That ended its world, if any.


@_message
class FirstState(Message):
    """Of a worker that has yet to get rank 0's, or to give it."""

    checksum: int


@_message
class Vote(Message):
    generation: int
    mark: Mark
    is_done: bool
    is_leaving: bool


@_message
class Unreachable(Message):
    generation: int
    ranks: list[int]


@_message
class Reached(Message):
    worker: int


@_message
class Goodbye(Message):
    """It makes no more calls. Those that it has made may still be running on other ranks."""

    how: Text  # To follow "it".
    has_raised: bool
    generation: int | None  # Whose engine it has started, so that the others' calls miss it.


@_message
class Reconnecting(Message):
    """The end of this connection does not mean that the worker has died."""


# From the coordinator.


@_message
class Welcome(Message):
    instance: Text  # Random. It stays the same under a new coordinator.
    is_founder: bool
    places: list[list[Text]]  # The host, host id and rack of each member.
    heartbeat_timeout: float


@_message
class Start(Message):
    generation: int
    workers: list[int]  # By rank.
    holders: list[int]  # The ranks that have the state.
    mark: Mark | None  # None until the founders have agreed on a state.
    news: Text  # Why the members have changed.


@_message
class Commit(Message):
    mark: Mark
    is_done: bool
    is_last: bool  # Of its generation.


@_message
class Abort(Message):
    generation: int
    text: Text


@_message
class Barred(Message):
    """This worker is left out until it has reached these."""

    workers: list[int]


@_message
class End(Message):
    """For this worker, or for all."""

    text: Text
    is_failure: bool


# From a worker to its peers, when it has lost the coordinator.


@_message
class Outcome(Message):
    mark: Mark | None
    is_done: bool


# In ZooKeeper.


@_message
class Record(Message):
    """Written before a generation starts."""

    instance: Text
    generation: int
    workers: list[int]
    mark: Mark | None
    min_size: int


def text(words: str) -> Text:
    """Drops as much of the middle as it must, which keeps the cause and the fix."""
    words = "".join(c if c.isprintable() or c == "\n" else "?" for c in words)
    half = MAX_TEXT_LENGTH // 2 - 4
    return Text(words if len(words) <= MAX_TEXT_LENGTH else f"{words[:half]} [...] {words[-half:]}")


def encode(message: Message) -> bytes:
    return json.dumps([type(message).__name__, vars(message)]).encode() + b"\n"


def decode(line: bytes) -> Message:
    try:
        name, fields = json.loads(line)
        return _KINDS[name](*[check(fields[field]) for field, check in _checks(name)])
    except (ValueError, TypeError, KeyError, RecursionError):
        raise Malformed from None


# The members all send the same line in each step, and nothing in a vote can be changed.
_VOTE, _decode_vote = b'["Vote",', functools.lru_cache(maxsize=1)(decode)


class Reader:
    """Cuts a stream into messages."""

    def __init__(self) -> None:
        self._partial = bytearray()

    @property
    def is_between_messages(self) -> bool:
        return not self._partial

    def feed(self, data: bytes) -> list[Message]:
        *lines, rest = data.replace(HEARTBEAT, b"").split(b"\n")
        if len(self._partial) + len(lines[0] if lines else rest) > MAX_LINE_BYTES:
            raise Malformed
        if lines:
            lines[0] = bytes(self._partial) + lines[0]
            self._partial.clear()
        self._partial += rest
        return [(_decode_vote if line.startswith(_VOTE) else decode)(line) for line in lines]


@functools.cache
def _checks(name: str) -> list[tuple[str, _Check]]:
    return [(field, _check(hint)) for field, hint in typing.get_type_hints(_KINDS[name]).items()]


def _check(hint: Any) -> _Check:
    origin, inner = typing.get_origin(hint), list(map(_check, typing.get_args(hint)))
    if origin is types.UnionType:
        return lambda value: None if value is None else inner[0](value)
    if hint is Mark:
        numbers = _check(list[int])
        return lambda value: Mark(*numbers(value))
    kind: Any = str if hint is Text else origin or hint
    is_valid = _LIMITS.get(origin or hint, lambda value: True)

    def check(value: Any) -> Any:
        if type(value) is not kind or not is_valid(value):
            raise Malformed
        if origin is dict:
            return {inner[0](key): inner[1](each) for key, each in value.items()}
        return list(map(inner[0], value)) if origin is list else value

    return check


_LIMITS: dict[Any, Callable[[Any], bool]] = {
    int: lambda value: 0 <= value < 1 << 64,
    float: lambda value: 0 < value < math.inf,
    Text: lambda value: text(value) == value,
    list: lambda value: len(value) <= MAX_WORKERS,
    dict: lambda value: len(value) <= MAX_WORKERS,
}
