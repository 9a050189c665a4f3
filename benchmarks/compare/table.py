"""Sums up the collectives' rows: for each size, the speed-up over the strongest peer."""

import collections
import dataclasses
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from job import STYLES

Row = dict[str, Any]

FLOOR_PARTS = ("empty call", "memory", "memory, streamed", "fresh result", "trip")
LEGEND = """\
Times are medians, in µs. Speed-up: over the strongest peer, in turns with it in the same processes.
Its range is over the {}. Floor: an empty FFI call, plus the longer of one pass over the memory
and the trip of the sent lines between the cores. Limit: the speed-up of a call at that floor."""


@dataclasses.dataclass(frozen=True)
class Cell:
    bytes: int
    ours: float
    peer: str
    theirs: float
    speed_ups: Sequence[float]  # Of each run or, if there was only one, of each trial.
    floor: dict[str, float]  # Empty if it was not measured.

    @property
    def speed_up(self) -> float:
        return statistics.median(self.speed_ups)


def group(rows: Sequence[Row], *keys: str) -> dict[Any, list[Row]]:
    groups = collections.defaultdict(list)
    for row in rows:
        if "microseconds" in row:
            groups[tuple(row[key] for key in keys)].append(row)
    return groups


def median_times(rows: Sequence[Row]) -> dict[str, float]:
    times = collections.defaultdict(list)
    for row in rows:
        for who, time in row["microseconds"].items():
            times[who].append(time)
    return {who: statistics.median(each) for who, each in times.items()}


def is_peer(who: str) -> bool:
    return not who.startswith("jaxcoll") and who not in FLOOR_PARTS


def cells(rows: Sequence[Row]) -> list[Cell]:
    """Of one collective, style and number of ranks. A size that no peer ran is left out."""
    by_size = [list(_against_each_peer(each)) for each in group(rows, "bytes").values()]
    return [min(each, key=lambda cell: cell.speed_up) for each in by_size if each]


def _against_each_peer(rows: Sequence[Row]) -> Iterator[Cell]:
    times = median_times(rows)
    floor = {}
    if "trip" in times:
        memory = min(times["memory"], times.get("memory, streamed", times["memory"]))
        if rows[0]["style"] == "dispatch":
            memory = times["fresh result"]
        floor = {"empty call": times["empty call"], "memory": memory, "trip": times["trip"]}
    for peer in filter(is_peer, times):
        beside = [row for row in rows if peer in row["trials"]]
        by_run = [
            [a / b for a, b in zip(row["trials"][peer], row["trials"]["jaxcoll"], strict=True)]
            for row in beside
        ]
        speed_ups = by_run[0] if len(by_run) == 1 else list(map(statistics.median, by_run))
        ours = median_times(beside)["jaxcoll"]
        yield Cell(rows[0]["bytes"], ours, peer, times[peer], speed_ups, floor)


def lines(rows: Sequence[Row]) -> Iterator[str]:
    tables = group(rows, "ranks", "style")
    for (ranks, style), of_table in tables.items():
        yield f"\n{ranks} ranks, {STYLES[style]}"
        yield (
            f"{'':16} {'size':>8} {'jaxcoll':>8} {'peer':>8}  {'strongest peer':19} "
            f"{'speed-up (range)':19} {'floor':>7} {'limit':>6}  (empty call, memory, trip)"
        )
        for (name,), of_collective in group(of_table, "collective").items():
            for cell in cells(of_collective):
                yield f"{name:16} {_describe(cell)}"
    if tables:
        yield "\n" + LEGEND.format("runs" if len(group(rows, "run")) > 1 else "trials")


def _describe(cell: Cell) -> str:
    spread = f"{cell.speed_up:.2f}x ({min(cell.speed_ups):.2f}-{max(cell.speed_ups):.2f})"
    text = f"{name_size(cell.bytes):>8} {_time(cell.ours):>8} {_time(cell.theirs):>8}  "
    text += f"{cell.peer:19} {spread:19}"
    if not cell.floor:
        return text
    floor = cell.floor["empty call"] + max(cell.floor["memory"], cell.floor["trip"])
    parts = ", ".join(map(_time, cell.floor.values()))
    return f"{text} {_time(floor):>7} {cell.theirs / floor:5.2f}x  ({parts})"


def _time(micros: float) -> str:
    return f"{micros:,.{0 if micros >= 100 else 1 if micros >= 10 else 2}f}"


def name_size(size: int) -> str:
    power = min((size.bit_length() - 1) // 10, 3)
    return f"{size / 1024**power:g} {('B', 'KiB', 'MiB', 'GiB')[power]}"
