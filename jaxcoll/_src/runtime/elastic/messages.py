"""What the workers and the coordinator of an elastic job say to each other, once both have proved
the secret.

A message is one line of JSON. A zero byte, anywhere, is a heartbeat.

    worker: Hello                      coordinator: Welcome
    worker: Ready                      coordinator, once the members have all said so: Start
    workers: Vote, for each step       coordinator: Commit, or Abort, and then workers: Ready

Raise VERSION in network/protocol.py with any change.
"""

import dataclasses
import json
import math
import types
import typing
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


_KINDS: dict[str, tuple[type[Message], dict[str, Any]]] = {}
_M = typing.TypeVar("_M", bound=Message)


@typing.dataclass_transform(frozen_default=True)
def _message(kind: type[_M]) -> type[_M]:
    _KINDS[kind.__name__] = kind, typing.get_type_hints(kind)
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


def decode(line: bytes | bytearray) -> Message:
    try:
        name, fields = json.loads(line)
        kind, hints = _KINDS[name]
        return kind(**{field: _checked(fields[field], hint) for field, hint in hints.items()})
    except (ValueError, TypeError, KeyError, RecursionError):
        raise Malformed from None


class Reader:
    """Cuts a stream into messages."""

    def __init__(self) -> None:
        self._partial = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        *lines, rest = data.replace(HEARTBEAT, b"").split(b"\n")
        if len(self._partial) + len(lines[0] if lines else rest) > MAX_LINE_BYTES:
            raise Malformed
        if lines:
            lines[0] = bytes(self._partial) + lines[0]
            self._partial.clear()
        self._partial += rest
        return [decode(line) for line in lines]


def _checked(value: Any, hint: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is types.UnionType:
        return None if value is None else _checked(value, arguments[0])
    if hint is Mark:
        return Mark(*_checked(value, list[int]))
    if hint is Text:
        is_valid = type(value) is str and text(value) == value
    else:
        is_valid = type(value) is (origin or hint)
    if not is_valid or (origin and len(value) > MAX_WORKERS):
        raise Malformed
    if origin is list:
        return [_checked(each, arguments[0]) for each in value]
    if origin is dict:
        return {_checked(k, arguments[0]): _checked(v, arguments[1]) for k, v in value.items()}
    if (hint is int and not 0 <= value < 1 << 64) or (hint is float and not 0 < value < math.inf):
        raise Malformed
    return value
