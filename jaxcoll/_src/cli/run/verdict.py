"""Puts the end of a job into words and an exit status."""

import dataclasses
import signal
from collections.abc import Iterable

from jaxcoll._src.base.naming import name_ranks
from jaxcoll._src.cli.run.connection import Connection

_KEPT_BYTES = 8192
_LAST_LINES = 10
# What a rank did, by the kind of fault, where its exit status does not tell.
_FAULTS = {
    "left": "exited before a call that the others made",
    "timeout": "was late for a call by more than the timeout",
    "mismatch": "made a different call from the others",
    "deadlock": "waited in a cycle of ranks that wait for each other",
    "unreceived": "exited without receiving a message",
    "died": "died",
}


@dataclasses.dataclass(frozen=True)
class Verdict:
    status: int
    text: str = ""
    failed: bool = False  # Unlike a job that was told to stop, it may be restarted.
    restarts: int = 1  # How many of --max-restarts that takes.


@dataclasses.dataclass
class Rank:
    number: int
    connection: Connection
    status: int | None = None  # As Popen gives it.
    last_output: bytes = b""

    def note_output(self, data: bytes) -> None:
        self.last_output = (self.last_output + data)[-_KEPT_BYTES:]


def describe_fault(rank: Rank, kind: str | None) -> str:
    """Completes "it ...". `kind` is the fault monitor's, if that has blamed the rank."""
    if rank.status and kind not in ("timeout", "mismatch", "deadlock", "unreceived"):
        code = rank.status
        return f"exited with status {code}" if code > 0 else f"was killed by {_name(-code)}"
    return _FAULTS.get(kind or "", "reported an error")


def blame_rank(rank: Rank, how: str, code: int, *, name_host: bool) -> Verdict:
    """`code` is the status of this rank, or of another that it has made fail."""
    who = f"rank {rank.number} ({rank.connection.host})" if name_host else f"rank {rank.number}"
    text = f"jaxcoll: {who} failed first: it {how}, so the job was stopped. {advise(rank, code)}\n"
    return Verdict(exit_status(code), quote(rank, who) + text, failed=True)


def quote(rank: Rank, who: str) -> str:
    lines = [line for line in rank.last_output.splitlines() if line.strip()][-_LAST_LINES:]
    quoted = "".join(f"  | {line.decode(errors='replace')}\n" for line in lines)
    return f"jaxcoll: the last lines of {who}:\n{quoted}" if lines else ""


def advise(rank: Rank, code: int) -> str:
    advice = f"Look for the cause in the lines that begin with [{rank.number}]."
    if not rank.last_output.strip():
        advice = "It printed nothing."
    if code == -signal.SIGKILL:
        advice += " If nobody killed it, memory may have run out: see `dmesg` on its host."
    return advice


def exit_status(code: int) -> int:
    """As a shell gives it, for one from Popen."""
    return code if code > 0 else 128 - code


def blame_host(connection: Connection, ranks: Iterable[int]) -> Verdict:
    return Verdict(
        1,
        f"jaxcoll: lost {connection.host}, the host of {name_ranks(ranks)}: {connection.lost}. "
        "So the job was stopped. Check that host and its network.\n",
        failed=True,
    )


def blame_signal(number: int) -> Verdict:
    return Verdict(128 + number, f"jaxcoll: {_name(number)} stopped the job.\n")


def _name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
