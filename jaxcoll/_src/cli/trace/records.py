"""Reads the files that ranks save. docs/reference/tracing.md gives the format."""

import contextlib
import dataclasses
import functools
import itertools
import json
import pathlib
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

from jaxcoll._src.base.errors import UsageError
from jaxcoll._src.runtime.network import protocol

NEWEST_VERSION = 1  # Every version up to this one must stay readable.
MESSAGE_KINDS = ("send", "recv")
_START = b'{"type":"jaxcoll record"'
_MAX_HEADER_BYTES = 1 << 16
_MAX_LINE_BYTES = 32 << 20  # A group of a million members has a line of 13 MB.
_STATES = ("running", "done", "failed")


class Member(NamedTuple):
    rank: int
    device: int  # -1 in process mode.


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """There is one object for each group, whichever records name it."""

    platform: str
    members: tuple[Member, ...]

    @property
    def shows_waiting(self) -> bool:
        """On a GPU, a call's times are only those of putting it on the stream."""
        return self.platform == "cpu"


@dataclasses.dataclass(slots=True)
class Call:
    """One member's part in a collective."""

    group: Group
    member: Member
    number: int
    kind: str
    op: str
    dtype: str
    codec: str
    leaves: int
    bytes: int
    source: str
    begin: int  # In nanoseconds.
    end: int
    state: str


@dataclasses.dataclass(slots=True)
class Message:
    """One end of a message: a send or a receive."""

    peer: int | None  # None in a receive from any source that has no message.
    tag: int | None
    kind: str
    number: int  # From 1, among those from its sender to its receiver. 0 if it is not known.
    bytes: int
    source: str
    begin: int
    end: int
    state: str

    @property
    def name(self) -> str:
        peer = "any rank" if self.peer is None else f"rank {self.peer}"
        return f"send to {peer}" if self.kind == "send" else f"recv from {peer}"


@dataclasses.dataclass
class Record:
    job: str
    rank: int
    size: int
    host: str
    cause: str
    clock: str
    time: int  # When it was saved, by that clock.
    unix_time: int
    calls: list[Call]
    messages: list[Message] = dataclasses.field(default_factory=list)


def read(path: pathlib.Path) -> Record:
    """Checks the whole file before it keeps any of it, so a damaged one takes little memory."""
    try:
        with path.open("rb") as file:
            _check_header(path, header := file.readline(_MAX_HEADER_BYTES))
            with _rewound(file, header) as source:
                count = _check_sum(source)
                source.seek(0)
                lines = itertools.islice(_lines(source), count)
                return _parse(json.loads(line.decode(errors="replace")) for line in lines)
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    except (ValueError, TypeError, LookupError, RecursionError):
        raise UsageError(
            f"{path} is damaged or cut short. Copy it again from the host that saved it, or leave "
            "it out."
        ) from None


def _check_header(path: pathlib.Path, header: bytes) -> None:
    if not _START.startswith(header[: len(_START)]):
        raise UsageError(f"{path} is not a rank's record. Pass a rank-N.jsonl file.")
    version = _field(json.loads(header.decode(errors="replace")), "version", int)
    if version > NEWEST_VERSION:
        raise UsageError(
            f"{path} has version {version} of the format, and this jaxcoll reads up to version "
            f"{NEWEST_VERSION}. Upgrade jaxcoll."
        )


@contextlib.contextmanager
def _rewound(file: IO[bytes], header: bytes) -> Iterator[IO[bytes]]:
    """The file from its start, or a copy on disk if it is a pipe."""
    if file.seekable():
        file.seek(0)
        yield file
        return
    with tempfile.TemporaryFile() as copy:
        copy.write(header)
        copy.writelines(_lines(file))
        copy.seek(0)
        yield copy


def _lines(file: IO[bytes]) -> Iterator[bytes]:
    while line := file.readline(_MAX_LINE_BYTES):
        if len(line) == _MAX_LINE_BYTES:
            raise ValueError
        yield line


def _check_sum(file: IO[bytes]) -> int:
    """Gives the number of lines before the last one, which holds their checksum."""
    count, checksum, last = -1, 0, b""
    for line in _lines(file):
        count, checksum, last = count + 1, zlib.crc32(last, checksum), line
    if len(last) > _MAX_HEADER_BYTES or json.loads(last)["crc32"] != checksum:
        raise ValueError
    return count


def _field(line: Any, name: str, kind: Any) -> Any:
    value = line[name]
    if type(value) is not kind or (kind is int and not 0 <= value < 2**63):
        raise ValueError
    # A record may come from someone else, and its texts go to a terminal.
    return value if kind is not str else _printable(value)


@functools.cache  # It also lets equal texts share their memory.
def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else "?" for each in text)


def _plain_fields(cls: type) -> list[tuple[str, Any]]:
    return [
        (field.name, field.type) for field in dataclasses.fields(cls) if field.type in (int, str)
    ]


_RECORD_FIELDS, _CALL_FIELDS, _MESSAGE_FIELDS = map(_plain_fields, (Record, Call, Message))
_group = functools.cache(Group)


def _parse(lines: Iterable[Any]) -> Record:
    lines = iter(lines)
    head: Any = next(lines, {})
    record = Record(**{name: _field(head, name, kind) for name, kind in _RECORD_FIELDS}, calls=[])
    if not record.rank < record.size <= protocol.MAX_RANKS:
        raise ValueError
    places: dict[int, tuple[Group, Member]] = {}
    for line in lines:
        if line["type"] == "group":
            places[_field(line, "id", int)] = _parse_group(line, record)
        elif line["type"] == "call":
            call = Call(*places[line["group"]], *(_field(line, *field) for field in _CALL_FIELDS))
            if call.state not in _STATES or call.end < call.begin:
                raise ValueError
            record.calls.append(call)
        elif line["type"] == "message":
            record.messages.append(_parse_message(line))
    return record


def _parse_message(line: Any) -> Message:
    peer, tag = (_field(line, name, int) if name in line else None for name in ("peer", "tag"))
    message = Message(peer, tag, *(_field(line, *field) for field in _MESSAGE_FIELDS))
    if message.kind not in MESSAGE_KINDS or message.state not in _STATES:
        raise ValueError
    if message.end < message.begin:
        raise ValueError
    return message


def _parse_group(line: Any, record: Record) -> tuple[Group, Member]:
    members = tuple(Member(*pair) for pair in line["members"])
    own = members[_field(line, "self", int)]
    if own.rank != record.rank or any(type(n) is not int for member in members for n in member):
        raise ValueError
    return _group(_field(line, "platform", str), members), own
