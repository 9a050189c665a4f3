"""Reads the kind of a fault and the ranks to blame from its error.

XLA turns an engine's error into an exception of its own, and keeps only the text. So each text ends
with a tag, which xla_ffi/fault/blame.cc and `_errors.tag` write.
"""

import dataclasses
import re

from jaxcoll._src.base.errors import UsageError

_TAG = re.compile(r"\[kind=([a-z]+)(?: ranks=(\d{1,7}(?:[,-]\d{1,7})*))?\]")


@dataclasses.dataclass(frozen=True)
class Failure:
    """What went wrong in a job, as `failure` finds it.

    Attributes:
      kind: One of the kinds that `failure` lists, such as "died".
      ranks: The ranks at fault, in order. There may be none.
    """

    kind: str
    ranks: tuple[int, ...]


def failure(exception: BaseException) -> Failure | None:
    """What went wrong in the job, or None if `exception` does not come from jaxcoll.

    It also looks at the exceptions that this one was raised from.

    Returns:
      A `Failure`, whose `kind` is one of these:

      - "died": a rank was killed, or crashed;
      - "left": a rank raised an exception, was interrupted, or exited too early;
      - "timeout": a rank is stopped, stuck or cut off, skipped a call, or never joined;
      - "mismatch": ranks differ in a call, a version or a setting. All outside a clear majority
        are at fault, and so are both ends of a message that does not fit its `recv`;
      - "deadlock": the ranks wait for each other in a cycle;
      - "unreceived": a rank exited without receiving a message;
      - "coordinator": the coordinator died, or does not answer;
      - "usage": an argument or a setting is wrong;
      - "error": anything else, such as an error from NCCL.
    """
    if not isinstance(exception, BaseException):
        raise UsageError(f"failure got {exception!r:.60}. Pass the exception that you caught.")
    chain: list[BaseException] = []
    link: BaseException | None = exception
    while link is not None and not any(link is seen for seen in chain):
        chain.append(link)
        link = link.__cause__
    ours = [each for each in chain if "jaxcoll: " in str(each)]
    for each in ours:
        if found := read_tag(str(each)):
            return found
    if not ours:
        return None
    return Failure("usage" if isinstance(ours[-1], UsageError) else "error", ())


def read_tag(text: str) -> Failure | None:
    if not (tags := _TAG.findall(text)):
        return None
    kind, runs = tags[-1]  # An earlier one is quoted from another rank.
    return Failure(kind, _expand(runs))


def _expand(runs: str) -> tuple[int, ...]:
    ends = [run.split("-") for run in runs.split(",") if run]
    return tuple(rank for run in ends for rank in range(int(run[0]), int(run[-1]) + 1))
