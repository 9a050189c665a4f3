"""Decides who is a member, and which steps take effect. It does no I/O and reads no clock.

A step takes effect when every member has voted for it. Anything else ends the generation. The
members then say which state they hold, and the next generation goes on from the last that took
effect. A worker that holds another is a newcomer, whatever it was before.
"""

import contextlib
import math
import secrets
from collections.abc import Iterable, Iterator
from typing import Protocol

from jaxcoll._src.base import differences
from jaxcoll._src.base.config import Settings
from jaxcoll._src.base.errors import tag
from jaxcoll._src.base.failure import Failure, read_tag
from jaxcoll._src.runtime.elastic import messages as m
from jaxcoll._src.runtime.elastic import origin
from jaxcoll._src.runtime.elastic.generation import Generation, Worker
from jaxcoll._src.runtime.elastic.messages import Mark, Message, text

# Generations in a row that a fault may end with no member gone, before someone must go.
_MAX_STRIKES = 3
_TOO_LATE = (
    "the others have returned from elastic.run() without this worker, which therefore leaves. A "
    "newcomer can join only the program's first run()."
)
_REPLACED = f"this worker's job has ended, and another has its address.{tag('coordinator')}"


class Outside(Protocol):
    def send(self, workers: Iterable[int], message: Message) -> None: ...

    def hang_up(self, worker: int) -> None:
        """If it is alive, it connects again."""

    def begin(self, record: m.Record, hosts: list[str]) -> None:
        """A generation is about to start. Raises if this coordinator has been replaced."""

    def report(self, words: str) -> None: ...


class Membership:
    def __init__(
        self,
        outside: Outside,
        settings: Settings,
        now: float,
        record: m.Record | None = None,
        abandoned_after: float = 0.0,
        max_workers: int = m.MAX_WORKERS,
    ) -> None:
        """`settings.size` workers found the job.

        With a `record`, this coordinator follows another. If none of those members has come
        `abandoned_after` seconds later, founders may begin a new job.

        `max_workers` is as many as the process has descriptors for.
        """
        self.end: m.End | None = None
        self._outside, self._settings, self._now = outside, settings, now
        self._instance = text(record.instance if record else secrets.token_hex(16))
        self._min_size = record.min_size if record else settings.min_size
        self._workers = {id: Worker(id, now) for id in (record.workers if record else ())}
        self._first_hello: m.Hello | None = None
        self._generation = Generation(-1, [], is_over=True)
        self._mark: Mark | None = None  # Of the last state that took effect.
        self._origin = origin.Origin(next(iter(self._workers.values()), None))
        self._is_done = False  # Whether that ended a run().
        self._keepers = set(self._workers.values())  # Those who may hold it.
        self._max_workers = max_workers
        self._in_batch = self._is_regroup_due = False
        self._ever_cut: set[Worker] = set()  # Only these have anything in `cut_from`.
        self._strikes = 0
        self._short_deadline = now + settings.start_timeout  # For enough workers.
        self._is_founding = True
        self._founders_lost = 0  # Nobody waits for their replacements.
        self._founding_opens_at = now + abandoned_after if record else now
        self._is_recovering = record is not None  # The members know more than the record.
        if record:
            self._mark = record.mark
            former = list(self._workers.values())
            news = ["The job has a new coordinator."]
            self._generation = Generation(record.generation, former, is_over=True, news=news)

    def advance(self, now: float, *, was_paused: bool = False) -> None:
        """Moves the time on. While we were paused we heard nobody, which makes nobody late."""
        if was_paused:
            for worker in self._workers.values():
                worker.heard_at += now - self._now
        self._now = now

    @contextlib.contextmanager
    def batch(self) -> Iterator[None]:
        """For events that have come together. They cost one look at every worker, not one each."""
        self._in_batch = True
        try:
            yield
        finally:
            self._in_batch = False
        if self._is_regroup_due:
            self._regroup()

    def hear(self, id: int) -> None:
        """Any byte has come from a worker."""
        if worker := self._workers.get(id):
            worker.heard_at, worker.is_silent = self._now, False

    def handle(self, id: int, message: Message) -> None:
        """Raises `Malformed` for one that the worker has no business sending."""
        if isinstance(message, m.Hello):
            return self._greet(id, message)
        worker = self._workers.get(id)
        if worker is None or worker.has_left or self.end:
            return None
        if worker.hello is None:
            raise m.Malformed
        match message:
            case m.Vote() | m.Unreachable():
                # A commit depends on who waits, so those who may not must have been turned away.
                if self._is_regroup_due and not self._generation.is_over:
                    self._regroup()
                generation = self._generation
                is_current = message.generation == generation.number and not generation.is_over
                if is_current and worker in generation.ranks:
                    self._handle_member(generation.ranks[worker], message)
                if not generation.is_over:  # A step costs no look at every worker for each vote.
                    return None
            case m.Ready():
                self._note_ready(worker, message)
            case m.FirstState():
                worker.first_state = message.checksum
            case m.Reached():
                worker.cut_from.discard(message.worker)
                if other := self._workers.get(message.worker):
                    other.cut_from.discard(id)
            case m.Goodbye():
                self._part(worker, message)
            case m.Reconnecting():
                worker.is_reconnecting, worker.ready = True, None
                self._abort_for(worker, "lost its connection to the coordinator", "timeout")
            case _:
                raise m.Malformed
        return self._regroup_soon()

    def disconnect(self, id: int) -> None:
        worker = self._workers.get(id)
        if worker is not None and not worker.is_reconnecting:
            if not worker.has_left:
                self._abort_for(worker, "died", "died")
            self._founders_lost += worker.is_founder
            self._forget(worker)
            self._regroup_soon()

    def tick(self) -> None:
        """Call it several times in a heartbeat timeout."""
        limit, generation = self._settings.heartbeat_timeout, self._generation
        for worker in list(self._workers.values()):
            silence = self._now - worker.heard_at
            if silence > limit and not worker.is_silent:
                worker.is_silent = True
                if not worker.has_left:
                    why = f"is stopped or cut off: it has been silent for {limit:g} s"
                    self._abort_for(worker, why, "timeout")
            elif worker.is_silent and silence > self._settings.start_timeout:
                self._outside.hang_up(worker.id)
                self._forget(worker)
            elif worker.ready and worker.cut_from and self._has_waited_too_long(worker):
                self._expel(
                    worker,
                    "this worker could not reach the job's members within JAXCOLL_START_TIMEOUT. "
                    "Set JAXCOLL_INTERFACE to an interface that the hosts share, and let the "
                    "firewall pass JAXCOLL_PORT_RANGE, or else every TCP port.",
                )
        if self._now > generation.cut_deadline:
            self._abort_for_cuts()
        if self._now > generation.deadline:
            self._excuse_the_late()
        self._regroup()

    def stop(self, why: str) -> None:
        self._finish(why + tag("coordinator"), is_failure=True)

    # Arrivals.

    def _greet(self, id: int, hello: m.Hello) -> None:
        if (known := self._workers.get(id)) and known.has_left:
            self._forget(known)
        elif known and self._is_recovering and known in self._generation.ranks:
            self._resume_with(hello)
        if refusal := self.end or self._refusal(hello):
            self._outside.report(f"refused a worker ({hello.host}): {refusal.text}")
            return self._outside.send([id], refusal)
        self._first_hello = self._first_hello or hello
        worker = self._workers.setdefault(id, Worker(id, self._now))
        self._abort_for(worker, "lost its connection to the coordinator", "timeout")
        worker.hello, worker.ready, worker.is_reconnecting = hello, None, False
        self.hear(id)
        worker.is_founder = self._is_founding and not hello.instance and self._has_room(worker)
        if worker.is_founder:
            self._origin.note_founder(hello)
        self._outside.report(f"a worker ({hello.host}) has come")
        return self._welcome(worker)

    def _has_room(self, founder: Worker) -> bool:
        workers, size = self._workers.values(), self._settings.size or 0
        return len(workers) <= size or sum(w.is_founder for w in workers if w is not founder) < size

    def _resume_with(self, member: m.Hello) -> None:
        """The job lives on, so those who came before this member must be like it."""
        self._is_founding, self._first_hello = False, member
        for worker in self._workers.values():
            if worker.hello and (refusal := self._refusal(worker.hello)):
                self._expel(worker, refusal.text)

    def _refusal(self, hello: m.Hello) -> m.End | None:
        first, why = self._first_hello or hello, None
        facts = [
            {str(name): value for name, value in each.facts.items()} for each in (first, hello)
        ]
        if hello.instance not in ("", self._instance):
            why = _REPLACED
        elif hello.job != first.job:
            why = (
                "this worker came to the coordinator of another job. Give each job its own "
                "JAXCOLL_COORDINATOR, or if they are one job, the same JAXCOLL_JOB."
            )
        elif len(self._workers) >= m.MAX_WORKERS:
            why = f"an elastic job has at most {m.MAX_WORKERS} workers. Start no more."
        elif len(self._workers) >= self._max_workers:
            why = (
                f"the coordinator may open files for only {self._max_workers} workers. Raise the "
                "hard limit (`ulimit -Hn`) on its host."
            )
        elif table := differences.table(facts, ["the job", "this worker"]):
            why = table.rpartition(" [kind=")[0] + tag("mismatch")
        return None if why is None else m.End(text(why), True)

    def _welcome(self, worker: Worker) -> None:
        hellos = (each.hello for each in self._generation.workers if each.is_present)
        places = [[hello.host, hello.host_id, hello.rack] for hello in hellos if hello]
        timeout = float(self._settings.heartbeat_timeout)
        welcome = m.Welcome(self._instance, worker.is_founder, places, timeout)
        self._outside.send([worker.id], welcome)

    def _note_ready(self, worker: Worker, ready: m.Ready) -> None:
        generation = self._generation
        worker.ready, worker.ready_at = ready, self._now
        if worker not in generation.ranks:
            return
        if self._is_recovering and ready.mark and (not self._mark or ready.mark >= self._mark):
            self._mark, self._is_done = ready.mark, ready.run > ready.mark.run
        if not generation.is_over:
            generation.fault = ready.fault or f"a step failed.{tag('error')}"
            self._abort(generation.fault)
            if (blame := read_tag(generation.fault)) and blame.kind == "timeout":
                late = (each for each, rank in generation.ranks.items() if rank in blame.ranks)
                generation.excused.update(late)  # They have had their time.
        generation.deadline = min(generation.deadline, self._now + self._settings.timeout)

    # Steps.

    def _handle_member(self, rank: int, message: Message) -> None:
        generation = self._generation
        match message:
            case m.Vote():
                generation.votes[rank] = message
                self._count_votes()
            case m.Unreachable():
                for other in set(message.ranks) & set(range(len(generation.workers))) - {rank}:
                    generation.workers[rank].cut_from.add(generation.workers[other].id)
                    generation.workers[other].cut_from.add(generation.workers[rank].id)
                    self._ever_cut |= {generation.workers[rank], generation.workers[other]}
                    # The other reports show which end is at fault.
                    soon = self._now + self._settings.heartbeat_timeout / 4
                    generation.cut_deadline = min(generation.cut_deadline, soon)

    def _count_votes(self) -> None:
        generation = self._generation
        votes, missing = generation.votes, len(generation.workers) - len(generation.votes)
        if generation.news:  # A member has said goodbye.
            return self._abort(" ".join(generation.news) + tag("left"))
        if missing:
            # A transfer may take any time, and each of its calls has a deadline. Rank 0 sends.
            if not (generation.is_transferring and missing > 1 and 0 not in votes):
                generation.deadline = min(generation.deadline, self._now + self._settings.timeout)
            return None

        generation.votes, generation.deadline, generation.is_transferring = {}, math.inf, False
        if votes[0].mark != self._mark and votes[0].mark.steps:
            self._strikes = 0
            for worker in generation.workers:
                worker.has_stepped = True
        self._mark, self._keepers = votes[0].mark, set(generation.workers)
        self._is_done = any(vote.is_done for vote in votes.values())
        if not self._is_done:
            for rank in (rank for rank, vote in votes.items() if vote.is_leaving):
                generation.workers[rank].has_left = True
                generation.add_news(f"{generation.name(rank)} left after SIGTERM.")
            generation.is_over = bool(generation.news) or self._has_newcomers()
        return self._tell_members(m.Commit(self._mark, self._is_done, generation.is_over))

    def _has_newcomers(self) -> bool:
        members = {worker.id for worker in self._generation.workers}
        return any(not worker.cut_from & members for worker in self._waiting())

    def _tell_members(self, message: Message) -> None:
        self._outside.send((worker.id for worker in self._generation.workers), message)

    # Departures.

    def _abort(self, why: str) -> None:
        generation = self._generation
        if not generation.is_over:
            generation.is_over, generation.deadline = True, math.inf
            generation.news = generation.news or [why.rpartition(" [kind=")[0] or why]
            self._tell_members(m.Abort(generation.number, text(why)))

    def _abort_for(self, worker: Worker, what: str, kind: str) -> None:
        generation = self._generation
        if (rank := generation.ranks.get(worker)) is not None and not self._is_recovering:
            news = f"{generation.name(rank)} {what}."
            if generation.fault and len(generation.news) == 1:  # That was only its effect.
                generation.news.clear()
            generation.fault = ""
            generation.add_news(news)
            self._abort(news + tag(kind, [rank]))

    def _abort_for_cuts(self) -> None:
        generation = self._generation
        generation.cut_deadline = math.inf
        members = {worker.id for worker in generation.workers}
        if ranks := [r for worker, r in generation.ranks.items() if worker.cut_from & members]:
            self._abort(f"A link between {generation.name(*ranks)} is cut.{tag('timeout', ranks)}")

    def _excuse_the_late(self) -> None:
        generation, seconds = self._generation, self._settings.timeout
        late = [
            worker
            for worker, rank in generation.ranks.items()
            if (worker.ready is None if generation.is_over else rank not in generation.votes)
        ]
        generation.deadline = math.inf
        generation.excused.update(late)
        for worker in filter(lambda worker: worker.is_present, late):
            self._abort_for(worker, f"is {seconds:g} s late (JAXCOLL_TIMEOUT)", "timeout")

    def _part(self, worker: Worker, goodbye: m.Goodbye) -> None:
        """The others go on until they miss it: they may be in its last call, or raise too."""
        generation = self._generation
        worker.has_left, worker.ready = True, None
        if (rank := generation.ranks.get(worker)) is None:
            return
        generation.fault = ""
        generation.add_news(f"{generation.name(rank)} left: it {goodbye.how}.")
        if goodbye.has_raised:
            generation.raised[rank] = goodbye.how
        if generation.votes or goodbye.generation != generation.number:
            self._abort(" ".join(generation.news) + tag("left"))

    def _expel(self, worker: Worker, why: str, *, is_failure: bool = True) -> None:
        if not worker.has_left:
            worker.has_left, worker.ready = True, None
            self._outside.report(f"sent a worker ({worker.host}) away: {why}")
            self._outside.send([worker.id], m.End(text(why), is_failure))

    def _forget(self, worker: Worker) -> None:
        worker.has_left, worker.ready = True, None
        del self._workers[worker.id]
        self._ever_cut.discard(worker)
        for other in self._ever_cut:
            other.cut_from.discard(worker.id)

    def _finish(self, why: str, *, is_failure: bool) -> None:
        if self.end is None:
            self.end = m.End(text(why), is_failure)
            self._outside.send(self._workers, self.end)

    # The next generation.

    def _regroup_soon(self) -> None:
        self._is_regroup_due = True
        if not self._in_batch:
            self._regroup()

    def _regroup(self) -> None:
        self._is_regroup_due = False
        if self.end:
            return None
        if self._is_founding:
            return self._found()
        generation = self._generation
        for worker in self._waiting():
            self._turn_away_if_late(worker)
        if all(keeper.has_left for keeper in self._keepers):
            return self._end_without_members()
        if not generation.is_over or any(
            worker.is_present and worker.ready is None and worker not in generation.excused
            for worker in generation.workers
        ):
            return None
        if generation.fault:
            self._judge()
        chosen = self._choose()
        if self.end or (self._is_done and not chosen):  # Between two runs, nobody may need one.
            return None
        if self._mark is None and not any(map(self._has_state, chosen)):
            return self._go_on_without_origin(chosen)
        has_state = any(map(self._has_state, chosen))
        if self._is_recovering:  # Only a member can tell how far the job has come.
            has_state &= any(worker.ready for worker in generation.workers)
        if has_state and len(chosen) >= self._min_size:
            return self._start(chosen)
        return self._wait_for_more(len(chosen) if has_state else 0)

    def _has_state(self, worker: Worker) -> bool:
        return self._origin.is_shared_by(worker) if self._mark is None else worker.holds(self._mark)

    def _go_on_without_origin(self, chosen: list[Worker]) -> None:
        """A worker that has voted has received rank 0's state."""
        readies = filter(None, (worker.ready for worker in chosen))
        if received := [ready.candidate for ready in readies if ready.candidate]:
            self._mark = max(received)
            self._keepers = set(filter(self._has_state, chosen))
            self._regroup()
        elif any(self._has_state(each) and not each.has_left for each in self._workers.values()):
            self._wait_for_more(0)
        else:
            why = " ".join([*self._generation.news, origin.LOST])
            self._finish(why + tag("died", [0]), is_failure=True)

    def _found(self) -> None:
        waiting = [worker for worker in self._waiting() if worker.ready and not worker.ready.mark]
        size = (self._settings.size or math.inf) - self._founders_lost
        is_late = self._now > self._short_deadline
        is_whole = len(waiting) >= size and all(
            worker.ready or not (worker.is_founder and worker.is_present)
            for worker in self._workers.values()
        )
        may_begin = is_whole or (is_late and not self._is_recovering)
        if may_begin and len(waiting) >= self._min_size and self._now >= self._founding_opens_at:
            if not (ordered := self._origin.order(waiting, is_whole=is_whole)):
                if is_late:
                    self._finish(origin.ABSENT + tag("timeout", [0]), is_failure=True)
                return
            if self._is_recovering:
                self._begin_anew(waiting)
            self._is_founding = False
            self._keepers = set(waiting)
            self._start(ordered)
        elif is_late:
            self._wait_for_more(len(waiting))

    def _begin_anew(self, founders: list[Worker]) -> None:
        for worker in self._generation.workers:
            self._workers.pop(worker.id, None)
        self._instance, self._mark = text(secrets.token_hex(16)), None
        self._min_size = min(self._settings.min_size, len(founders))
        self._generation = Generation(self._generation.number, [], is_over=True)
        for worker in self._workers.values():
            if worker.hello and worker.hello.instance:
                self._expel(worker, _REPLACED)
            else:
                self._welcome(worker)

    def _waiting(self) -> list[Worker]:
        return [
            worker
            for worker in self._workers.values()
            if worker.ready and worker.is_present and self._now >= worker.barred_until
        ]

    def _has_waited_too_long(self, worker: Worker) -> bool:
        is_running = not self._generation.is_over
        return is_running and self._now - worker.ready_at > self._settings.start_timeout

    def _turn_away_if_late(self, worker: Worker) -> None:
        assert worker.ready is not None
        run, mark = worker.ready.run, self._mark
        if run == 0:
            if mark is not None or worker not in self._generation.ranks:  # It should warm up.
                worker.is_founder, worker.ready = False, None
                self._welcome(worker)
        elif mark and run < mark.run + self._is_done:
            if self._is_done and worker.holds(mark):  # It has missed the decision.
                worker.ready = None
                self._outside.send([worker.id], m.Commit(mark, True, True))
            else:
                self._expel(worker, _TOO_LATE, is_failure=False)

    def _judge(self) -> None:
        """A fault has ended the generation, and every member is still there."""
        generation = self._generation
        fault, generation.fault = generation.fault, ""
        blame = read_tag(fault) or Failure("error", ())
        self._strikes += 1
        # A rank that has voted while others time out in a call has skipped it.
        skipped = blame.kind == "timeout" and any(rank in generation.votes for rank in blame.ranks)
        is_bug = blame.kind in ("mismatch", "deadlock") or skipped
        if not is_bug and self._strikes < _MAX_STRIKES:
            return
        self._strikes = 0
        blamed = [worker for worker, rank in generation.ranks.items() if rank in blame.ranks]
        new = [worker for worker in generation.workers if not worker.has_stepped]
        for suspects in ([w for w in blamed if w in new], new, [] if is_bug else blamed):
            # Founders that differ have a bug, and so no better claim than each other.
            rest = [w for w in generation.workers if w not in suspects and w.holds(self._mark)]
            if suspects and any(worker.has_stepped or not is_bug for worker in rest):
                for worker in suspects:
                    self._expel(worker, f"the job goes on without this worker, after: {fault}")
                return
        self._finish(fault, is_failure=True)

    def _choose(self) -> list[Worker]:
        """Those who can all reach each other. Members keep their order, and holders come first."""
        waiting, ranks = self._waiting(), self._generation.ranks
        ids = {worker.id for worker in waiting}

        def seniority(worker: Worker) -> tuple[bool, float]:
            return not self._has_state(worker), ranks.get(worker, math.inf)

        def claim(worker: Worker) -> tuple[object, ...]:
            return not self._has_state(worker), len(worker.cut_from & ids), seniority(worker)

        chosen: dict[int, Worker] = {}
        for worker in sorted(waiting, key=claim):
            if not worker.cut_from & chosen.keys():
                chosen[worker.id] = worker
            elif worker in ranks and worker not in self._generation.excused:
                self._bar(worker)
        return sorted(chosen.values(), key=seniority)

    def _bar(self, worker: Worker) -> None:
        """Each return of a worker whose link works only now and then would hold up the others."""
        settings = self._settings
        pause = settings.heartbeat_timeout * (2 ** min(worker.times_barred, 16) - 1)
        worker.barred_until = self._now + min(pause, settings.start_timeout / 4)
        worker.times_barred += 1
        self._generation.excused.add(worker)
        self._outside.send([worker.id], m.Barred(sorted(worker.cut_from)))

    def _start(self, workers: list[Worker]) -> None:
        before, ids = self._generation, [worker.id for worker in workers]
        record = m.Record(self._instance, before.number + 1, ids, self._mark, self._min_size)
        self._outside.begin(record, [worker.host for worker in workers])
        holders = [rank for rank, worker in enumerate(workers) if worker.holds(self._mark)]
        if self._is_recovering:
            for rank in holders:
                workers[rank].has_stepped = bool(self._mark and self._mark.steps)
        self._is_recovering, self._short_deadline = False, math.inf
        self._generation = generation = Generation(record.generation, workers)
        generation.is_transferring = len(holders) < len(workers)
        if self._mark is None:
            self._keepers, self._origin.worker = set(workers), workers[0]
        else:  # A newcomer may have received the state, and not have been told that all did.
            self._keepers |= {workers[rank] for rank in holders}
        for worker in workers:
            worker.ready = None

        news = list(before.news)
        joined = [rank for worker, rank in generation.ranks.items() if worker not in before.ranks]
        if joined and before.workers:
            news.append(f"{generation.name(*joined)} joined.")
        words = " ".join([*news, f"The job has {_count(len(workers))}."])
        self._outside.report(words)
        start = m.Start(generation.number, ids, holders, self._mark, text(words if news else ""))
        self._tell_members(start)

    def _wait_for_more(self, count: int) -> None:
        seconds = self._settings.start_timeout
        if self._short_deadline == math.inf:
            self._short_deadline = self._now + seconds
            words = f"{_count(count)} left, of at least {self._min_size}. Waiting {seconds:g} s."
            self._outside.report(words)
        elif self._now > self._short_deadline:
            able = "that hold or can get its state" if self._generation.workers else "that came"
            self._finish(
                f"the job needs at least {_count(self._min_size)}, and after {seconds:g} s of "
                f"waiting there are {count} {able}. {' '.join(self._generation.news)} Start more, "
                "lower --min-np (JAXCOLL_MIN_SIZE), or raise JAXCOLL_START_TIMEOUT."
                + tag("timeout"),
                is_failure=True,
            )

    def _end_without_members(self) -> None:
        generation = self._generation
        if self._is_done or (self._mark is None and not (generation.is_over or generation.raised)):
            # Those that are still connected wait for each other, through us.
            if not any(w.id in self._workers and not w.is_silent for w in generation.workers):
                self._finish(_TOO_LATE, is_failure=False)
        elif generation.raised:
            rank, how = min(generation.raised.items())
            self._finish(
                f"the job has ended, since its last members raised exceptions. "
                f"{generation.name(rank)} {how}.{tag('left', generation.raised)}",
                is_failure=True,
            )
        else:
            self._finish(
                f"no worker that holds the job's state is left. {' '.join(generation.news)} Start "
                f"the job again, from a checkpoint.{tag('died', range(len(generation.workers)))}",
                is_failure=True,
            )


def _count(workers: int) -> str:
    return f"{workers} worker{'s' * (workers != 1)}"
