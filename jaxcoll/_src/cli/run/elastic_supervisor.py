"""Watches the workers of an elastic job, and replaces those that fail while the others go on.

A worker keeps its number, which its replacement takes over. Its rank in the job may change.
"""

import asyncio
import collections
import dataclasses
import functools
import time
from collections.abc import Callable, Mapping

from jaxcoll._src.cli.run import verdict
from jaxcoll._src.cli.run.channel import Message
from jaxcoll._src.cli.run.connection import Connection, HostError
from jaxcoll._src.cli.run.output import Relay
from jaxcoll._src.cli.run.recruiter import Recruiter
from jaxcoll._src.cli.run.supervisor import FAULT_SECONDS, Supervisor
from jaxcoll._src.cli.run.verdict import Rank, Verdict
from jaxcoll._src.runtime.faults.verdict_socket import Note

_NOTE_SECONDS = 10.0  # After one member has finished, for the others to say so too.
_RETRY_SECONDS = 10.0  # Between attempts to find a host for a replacement.


class ElasticSupervisor(Supervisor):
    def __init__(
        self,
        placement: Mapping[Connection, range],
        relay: Relay,
        signals: list[int],
        grace: float,
        recruiter: Recruiter,
        restarts: int,
        max_restarts: int,
    ) -> None:
        super().__init__(placement, relay, signals, grace)
        self._recruiter, self._max_restarts = recruiter, max_restarts
        self._restarts = restarts
        self._replacing: set[asyncio.Task] = set()
        self._choosing = asyncio.Lock()
        self._gone: list[Rank] = []  # Those that failed before the end, in order.
        self._members: set[int] = set()  # The workers that have had the job's state.
        self._has_begun = False
        self._finishers: set[int] = set()  # The members that have seen the last step.
        self._finished_at: float | None = None
        self._is_closed = False  # To newcomers.
        self._why_broken: str | None = None

    async def _watch(self) -> Verdict:
        try:
            while not (self._signals or self._is_over()):
                await self._wait(lambda: self._is_over() or self._trouble())
                await self._handle_failures()
        finally:
            for task in self._replacing:
                task.cancel()
        if self._is_broken():  # The members have an error to handle, and may be saving the state.
            await self._wait(lambda: not self._workers() & self._members, self._grace)
        await self._flush()
        outcome, restarts = await self._conclude(self._judge()), self._false_starts()
        may_restart = outcome.failed and restarts > 0
        return dataclasses.replace(outcome, failed=may_restart, restarts=restarts)

    def _false_starts(self) -> int:
        """How often worker 0 has failed before the others had its state.

        Only a new start of all can replace it then: a newcomer would not restore as rank 0 does.
        """
        if self._has_begun or self._ranks[0].connection.lost:
            return 0
        return sum(worker.number == 0 for worker in self._gone)

    def _note(self, host: Connection, event: Message) -> None:
        match event:
            case {"kind": "note", "rank": number, "note": Note.MEMBER}:
                self._members.add(number)
                self._finishers.discard(number)
                self._has_begun, self._finished_at = True, None
            case {"kind": "note", "rank": number, "note": Note.FINISHED}:
                self._finishers.add(number)
                self._is_closed, self._finished_at = True, time.monotonic()
            case {"kind": "ended", "status": 0}:
                self._is_closed = True
        super()._note(host, event)

    def _workers(self) -> set[int]:
        """Those that are running."""
        return {n for host, numbers in self._running.items() if not host.lost for n in numbers}

    def _is_broken(self) -> bool:
        return self._finished_at is None and bool(self._fault or self._why_broken)

    def _is_over(self) -> bool:
        if self._relay.reader_gone or self._is_broken():
            return True
        if self._finished_at is None:
            is_expecting = self._trouble() or (self._replacing and not self._is_closed)
            return not (self._workers() or is_expecting)
        # The rest are still starting, or were stopped and left behind.
        is_recent = time.monotonic() < self._finished_at + _NOTE_SECONDS
        return not self._workers() & (self._members if is_recent else self._finishers)

    async def _handle_failures(self) -> None:
        # If the whole job has failed, the coordinator is about to say so.
        await self._wait(lambda: self._is_over() or not self._trouble(), FAULT_SECONDS)
        if self._signals or self._is_over():
            return
        failures = self._take_failures()
        if self._finished_at is None and failures:
            is_coordinated = await self._recruiter.has_coordinator()
            for worker in failures:
                self._respond(worker, is_coordinated)

    def _take_failures(self) -> list[Rank]:
        failures, self._failed = self._failed, []
        while host := self._lost_host():
            failures += [self._ranks[number] for number in sorted(self._running[host])]
            self._running[host].clear()
        self._gone += failures
        return failures

    def _respond(self, worker: Rank, is_coordinated: bool) -> None:
        self._members.discard(worker.number)
        can_replace = self._restarts < self._max_restarts and not self._is_closed
        founds = worker.number == 0 and not is_coordinated  # It is to start the coordinator.
        can_found = can_replace and not worker.connection.lost
        if not is_coordinated and (self._has_begun or (founds and not can_found)):
            self._why_broken = "the job has no coordinator"
            return
        if can_replace:
            self._restarts += 1
            plan = f"Starting a replacement ({self._restarts} of {self._max_restarts})"
            task = asyncio.create_task(self._replace(worker, founds))
            self._replacing.add(task)
            task.add_done_callback(self._replacing.discard)
        else:
            plan = "It is not replaced"
            plan += "" if self._is_closed else f", with --max-restarts {self._max_restarts}"
        self._relay.say(f"jaxcoll: {self._describe(worker)}. {plan}.\n")

    async def _replace(self, worker: Rank, founds: bool) -> None:
        """Waits for a host as long as other workers run."""
        has_warned = False
        while not self._is_closed:
            try:
                async with self._choosing:
                    await self._start(worker, founds)
                return
            except HostError as error:
                if not has_warned:
                    self._relay.say(
                        f"jaxcoll: cannot replace worker {worker.number} yet. {error.args[0]}\n"
                    )
                has_warned = True
            await self._wait(lambda: not self._workers(), _RETRY_SECONDS)
            if not self._workers():
                return

    async def _start(self, worker: Rank, founds: bool) -> None:
        load = collections.Counter(self._ranks[n].connection.host for n in self._workers())
        host = await self._recruiter.find_host(worker.connection.host, load)
        self._adopt(host, [worker.number])
        try:
            await self._recruiter.start(host, worker.number, founds)
        except HostError:
            self._running[host].discard(worker.number)
            self._open_pipes[host] -= 2
            self._ranks[worker.number] = worker
            raise

    def _describe(self, worker: Rank) -> str:
        host = worker.connection
        if worker.status is None:
            return f"worker {worker.number} was lost with {host.host}: {host.lost}"
        is_remote = any(each.remote for each in self._running)
        name = f"worker {worker.number} ({host.host})" if is_remote else f"worker {worker.number}"
        return f"{name} {verdict.describe_fault(worker, None)}"

    def _judge(self) -> Callable[[], Verdict]:
        self._take_failures()
        if self._signals and not self._is_broken():
            return functools.partial(verdict.blame_signal, self._signals[0])
        if self._relay.reader_gone:
            return super()._judge()
        unreplaced = [each for each in self._gone if self._ranks[each.number] is each]
        if self._finished_at is not None:
            culprits = [each for each in unreplaced if each.number in self._finishers]
            outcome = "after the job's last step"
        else:
            # The job went on after the earlier ones.
            culprits = (unreplaced or self._gone * self._is_broken())[::-1]
            culprits.sort(key=lambda each: each.status is not None)  # A lost host is a cause.
            outcome = f"and {self._why_broken or 'the job could not go on'}"
        if culprits or self._is_broken():
            return functools.partial(self._blame, culprits[0] if culprits else None, outcome)
        summary = (
            f"jaxcoll: the job finished. Workers that failed: {len(self._gone)}. "
            f"Replacements: {self._restarts}.\n"
        )
        return functools.partial(Verdict, 0, summary if self._gone else "")

    def _blame(self, worker: Rank | None, outcome: str) -> Verdict:
        if worker is None:
            return Verdict(1, "jaxcoll: the job failed. Its workers' output has the cause.\n", True)
        if worker.status is None:
            fix = "Check that host and its network."
            return Verdict(1, f"jaxcoll: {self._describe(worker)}, {outcome}. {fix}\n", True)
        text = verdict.quote(worker, f"worker {worker.number}")
        advice = verdict.advise(worker, worker.status)
        text += f"jaxcoll: {self._describe(worker)}, {outcome}. {advice}\n"
        return Verdict(verdict.exit_status(worker.status), text, failed=True)
