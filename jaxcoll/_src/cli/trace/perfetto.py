"""The timeline, in the JSON trace event format that ui.perfetto.dev opens."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from jaxcoll._src.cli.trace import matching
from jaxcoll._src.cli.trace.matching import Match
from jaxcoll._src.cli.trace.records import MESSAGE_KINDS, Call, Member, Message, Record

_Event = dict[str, Any]


def write(file: TextIO, records: Sequence[Record], matches: Sequence[Match]) -> None:
    file.write('{"displayTimeUnit":"ns","traceEvents":[')
    for index, event in enumerate(_events(records, matches)):
        file.write(",\n" if index else "\n")
        file.write(json.dumps(event, separators=(",", ":")))
    file.write("\n]}\n")


def _events(records: Sequence[Record], matches: Sequence[Match]) -> Iterator[_Event]:
    calls = [call for record in records for call in record.calls]
    begins = [message.begin for record in records for message in record.messages]
    origin = min([*begins, *(call.begin for call in calls)], default=0)
    # Perfetto treats ids as Linux does: 0 is reserved, and no thread may have a process's id.
    first_thread = 1 + records[0].size
    tracks = sorted({(call.member, call.group.platform) for call in calls})
    places = {
        (member, platform): {"pid": 1 + member.rank, "tid": first_thread + index}
        for index, (member, platform) in enumerate(tracks)
    }
    for record in records:
        title = {"name": f"rank {record.rank} ({record.host})"}
        yield {"ph": "M", "name": "process_name", "pid": 1 + record.rank, "args": title}
    for track, place in places.items():
        yield {"ph": "M", "name": "thread_name", **place, "args": {"name": _name_track(*track)}}

    def span(call: Call, name: str, category: str, nanoseconds: int) -> _Event:
        times = {"ts": (call.begin - origin) / 1000, "dur": nanoseconds / 1000}
        place = places[call.member, call.group.platform]
        return {"ph": "X", "name": name, "cat": category, **place, **times}

    for match in matches:
        for call in match:
            name = call.kind if call.state == "done" else f"{call.kind} ({call.state})"
            yield {**span(call, name, "call", call.end - call.begin), "args": _details(call)}
        for call, nanoseconds, awaited in matching.waits(match):
            yield span(call, f"waits for rank {awaited}", "wait", nanoseconds)
    yield from _message_events(records, origin, first_thread + len(tracks))


def _message_events(records: Sequence[Record], origin: int, first_thread: int) -> Iterator[_Event]:
    """Sends and receives have a track each, since a sendrecv is both at once."""

    def place(rank: int, kind: str) -> _Event:
        return {"pid": 1 + rank, "tid": first_thread + 2 * rank + MESSAGE_KINDS.index(kind)}

    def start(rank: int, message: Message) -> _Event:
        return {**place(rank, message.kind), "ts": (message.begin - origin) / 1000}

    for record in records:
        for kind in sorted({message.kind for message in record.messages}):
            title = {"name": kind}
            yield {"ph": "M", "name": "thread_name", **place(record.rank, kind), "args": title}
        for message in record.messages:
            name = message.name if message.state == "done" else f"{message.name} ({message.state})"
            details = {"source": message.source, "bytes": message.bytes, "tag": message.tag}
            span = {"dur": (message.end - message.begin) / 1000, "args": details}
            yield {"ph": "X", "name": name, "cat": "message", **start(record.rank, message), **span}
    for index, (sender, send, receiver, receive) in enumerate(matching.deliveries(records)):
        arrow = {"name": "message", "cat": "message", "id": index}
        yield {"ph": "s", **arrow, **start(sender, send)}
        # Perfetto points an arrow at the span that begins later, which a receive that waits is not.
        begin = max(receive.begin, min(send.begin, receive.end))
        arrival = {**place(receiver, "recv"), "ts": (begin - origin) / 1000}
        span = {"name": "arrives", "cat": "arrival", "dur": (receive.end - begin) / 1000}
        yield {"ph": "X", **span, **arrival}
        yield {"ph": "f", "bp": "e", **arrow, **arrival}


def _name_track(member: Member, platform: str) -> str:
    name = "process mode" if member.device < 0 else f"{platform} device {member.device}"
    return name if platform == "cpu" else f"{name} (enqueue)"


def _details(call: Call) -> dict[str, object]:
    names = ("number", "source", "bytes", "leaves", "dtype", "op", "codec")
    details = {name: value for name in names if (value := getattr(call, name)) != ""}
    return {**details, "members": len(call.group.members)}
