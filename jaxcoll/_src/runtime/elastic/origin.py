"""Who may give a job its first state.

Only rank 0 may have restored a checkpoint, or only its host may have the file. To start from
another worker's state would then lose all earlier work in silence.
"""

import math

from jaxcoll._src.runtime.elastic.generation import Worker
from jaxcoll._src.runtime.elastic.messages import Hello

LOST = (
    "rank 0 failed before it had given the others its state, which may be the only one that comes "
    "from a checkpoint. No step was taken. Start the job again."
)
ABSENT = (
    "rank 0 has not come, or has failed, and no worker on its host has taken its place. The job "
    "starts from that worker's state, so start it, or raise JAXCOLL_START_TIMEOUT."
)


class Origin:
    def __init__(self, worker: Worker | None = None) -> None:
        self.worker = worker  # Rank 0, until the members have agreed on a state.
        self._host_id: str | None = None  # Of the founder that asked to be rank 0.

    def note_founder(self, hello: Hello) -> None:
        if hello.rank == 0:
            self._host_id = hello.host_id

    def order(self, founders: list[Worker], *, is_whole: bool) -> list[Worker] | None:
        """By rank, or None if none of them can be rank 0."""
        ordered = sorted(founders, key=lambda worker: _place(_hello(worker)))
        if self._host_id is None:
            return ordered if is_whole or _hello(ordered[0]).rank is None else None
        first = next((each for each in ordered if _hello(each).host_id == self._host_id), None)
        return sorted(ordered, key=lambda each: each is not first) if first else None

    def is_shared_by(self, worker: Worker) -> bool:
        """Whether `worker` is known to start from the state that rank 0 does."""
        if (first := self.worker) is None:
            return False
        is_equal = first.first_state is not None and worker.first_state == first.first_state
        return is_equal or worker.id == first.id


def _hello(worker: Worker) -> Hello:
    assert worker.hello is not None
    return worker.hello


def _place(hello: Hello) -> tuple[float, str, str]:
    return math.inf if hello.rank is None else hello.rank, hello.rack, hello.host_id
