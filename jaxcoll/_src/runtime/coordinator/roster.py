"""Which workers the coordinator admits, and the ranks that it gives those that brought none."""

import collections

from jaxcoll._src.base.naming import name_ranks
from jaxcoll._src.runtime.coordinator.handshake import Hello, Refusal

_MAX_HOSTS_SHOWN = 16


class Roster:
    def __init__(self, size: int) -> None:
        self.size = size
        self.workers: list[Hello] = []  # In the order in which they came.
        self._claims: dict[int, Hello] = {}

    @property
    def is_full(self) -> bool:
        return len(self.workers) == self.size

    def admit(self, worker: Hello) -> None:
        if self.workers and worker.job != self.workers[0].job:
            raise Refusal(
                f"{worker} came to the coordinator of another job. Give each job its own "
                "JAXCOLL_COORDINATOR, or if they are one job, the same JAXCOLL_JOB.",
                other_job=True,
            )
        if worker.rank in self._claims:
            raise Refusal(
                f"{worker} came to a job that already has a {self._claims[worker.rank]}. Give "
                "each process its own JAXCOLL_RANK, and each job its own JAXCOLL_COORDINATOR.",
                other_job=self.is_full,
            )
        if self.is_full:
            raise Refusal(
                f"{worker} came to a job that already has its {self.size} processes. Start no "
                "more than that, and give each job its own JAXCOLL_COORDINATOR.",
                other_job=True,
            )
        if worker.size not in (None, self.size):
            raise Refusal(
                f"{worker} has size {worker.size}, but the job has size {self.size}. "
                "Give every process the same JAXCOLL_SIZE."
            )
        if worker.rank is not None:
            if worker.rank >= self.size:
                raise Refusal(
                    f"{worker} is outside a job of size {self.size}. Number the ranks from 0 to "
                    f"{self.size - 1}."
                )
            self._claims[worker.rank] = worker
        self.workers.append(worker)

    def ranks(self) -> list[int]:
        """The rank of each of `workers`. Those of a host are adjacent, as are a rack's hosts."""
        lowest_claim = {w.host_id: rank for rank, w in sorted(self._claims.items(), reverse=True)}

        def place(index: int) -> tuple[int, str, str]:
            worker = self.workers[index]
            return lowest_claim.get(worker.host_id, self.size), worker.rack, worker.host_id

        waiting = [index for index, worker in enumerate(self.workers) if worker.rank is None]
        given = dict(zip(sorted(waiting, key=place), self._unclaimed(), strict=True))
        return [given[i] if w.rank is None else w.rank for i, w in enumerate(self.workers)]

    def absent_ranks(self) -> list[int]:
        """None can be known while a worker waits to be assigned one."""
        return self._unclaimed() if len(self._claims) == len(self.workers) else []

    def absence(self) -> str:
        """Says who has not come, as far as that can be known."""
        if absent := self.absent_ranks():
            return f"{name_ranks(absent)} did not join the job of {self.size} in time"
        counts = collections.Counter(worker.host for worker in self.workers)
        # A host that has fewer than the others is the likeliest to have lost one.
        fewest = sorted(counts, key=lambda host: (counts[host], host))[:_MAX_HOSTS_SHOWN]
        came = ", ".join(f"{counts[host]} from {host}" for host in sorted(fewest))
        if rest := len(counts) - len(fewest):
            came += f", and at least as many from each of {rest} more hosts"
        missing = self.size - len(self.workers)
        return f"{missing} of {self.size} workers did not join the job in time (it has {came})"

    def _unclaimed(self) -> list[int]:
        return [rank for rank in range(self.size) if rank not in self._claims]
