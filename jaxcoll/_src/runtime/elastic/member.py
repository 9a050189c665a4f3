"""A worker's part in an elastic job. See membership.py for the rules."""

import dataclasses
import logging
import math
import secrets
import threading
import time
from collections.abc import Callable

from jaxcoll._src.base.config import Settings
from jaxcoll._src.base.errors import JobError, UsageError, tag
from jaxcoll._src.runtime import pending
from jaxcoll._src.runtime import world as worlds
from jaxcoll._src.runtime.elastic import finding
from jaxcoll._src.runtime.elastic import messages as m
from jaxcoll._src.runtime.elastic.channel import Channel
from jaxcoll._src.runtime.elastic.messages import Mark, text
from jaxcoll._src.runtime.elastic.peers import Peers
from jaxcoll._src.runtime.elastic.worlds import Generation, install_warm_up
from jaxcoll._src.runtime.faults import exceptions
from jaxcoll._src.runtime.network import identity
from jaxcoll._src.runtime.rendezvous import facts, program
from jaxcoll._src.runtime.rendezvous.deadline import Deadline

_SLICE_SECONDS = 0.1
_MAX_HELLOS = 5
_AFTER_LEAVING = "after this worker has left its elastic job. Call init() to return as a newcomer."

_log = logging.getLogger("jaxcoll")


class TooLate(JobError):
    """The job has finished without this worker."""


class Terminated(Exception):
    """SIGTERM has come, and this worker is between two steps."""


class Member:
    """Its methods are for the thread that runs the steps."""

    def __init__(self, settings: Settings) -> None:
        self.settings = dataclasses.replace(settings, job=finding.job_name(settings))
        self.run = 0  # Counts the calls of elastic.run().
        self.mark: Mark | None = None  # Of this worker's last good state.
        self.is_done = False  # Whether that has ended a run().
        self.has_left = False
        self.has_sigterm = False  # One that comes in a run's last step counts in the next run.
        self.generation: Generation | None = None  # The one whose world is open.
        self._facts = facts.gather(settings, ()) | program.facts(settings, settings.job)
        self._id = secrets.randbits(63)
        self._candidate: Mark | None = None
        self._peers = Peers(self._id, settings)
        self._busy_since = math.inf  # With a step, or the start of an engine.
        self._closed = threading.Event()

        # The channel's thread sets these.
        self._changed = threading.Condition()
        self._channel: Channel | None = None
        self._lost_because: str | None = None
        self._welcome: m.Welcome | None = None
        self._newest: Generation | None = None
        self._commit: m.Commit | None = None
        self._outcome = m.Outcome(None, False)
        self._barred_from: list[int] = []
        self._end: m.End | None = None

    def join(self) -> None:
        """A founder waits for the others. A newcomer gets a world in which to warm up."""
        threading.Thread(target=self._watch_links, name="jaxcoll-links", daemon=True).start()
        self._connect(lambda: None)
        if self._is_founder():
            self.regroup("", lambda: None)
        if self.generation is None:
            assert self._welcome is not None
            install_warm_up(self._welcome, self.settings)

    def begin_run(self) -> None:
        self.run += 1
        self.is_done = False

    def begin_try(self) -> None:
        self._busy_since = time.monotonic()

    def state_first_checksum(self, checksum: int) -> None:
        self._send(m.FirstState(checksum))

    def vote(self, mark: Mark, *, is_done: bool, is_leaving: bool) -> m.Commit | None:
        """Gives None if the generation has ended with no decision. `regroup` then learns it."""
        generation = self.generation
        assert generation is not None
        self._busy_since = math.inf
        if generation.fault():  # The step may have caught the error.
            return None
        self._candidate, self._commit = mark, None
        vote = m.Vote(generation.start.generation, mark, is_done, is_leaving)
        assert self._channel is not None
        self._channel.ask(vote, usual_answer=m.Commit(mark, False, False))
        with self._changed:  # The coordinator keeps the deadline, and the channel watches it.
            while not (commit := self._take_commit()) and not generation.aborted_because:
                self._changed.wait(_SLICE_SECONDS)
        if commit:
            generation.note_commit(commit.mark)
        return commit

    def is_fault(self, error: BaseException) -> bool:
        """Whether `error` is the effect of a fault of the job, and not this worker's own."""
        if self.generation is None or self.generation.fault() is None:
            return False
        chain: list[BaseException] = []
        link: BaseException | None = error
        while link is not None and not any(link is seen for seen in chain):
            chain.append(link)
            link = link.__cause__ or link.__context__
        return any("jaxcoll: " in str(each) and not isinstance(each, UsageError) for each in chain)

    def regroup(self, fault: str, check: Callable[[], None]) -> None:
        """Closes the world, and opens the next, unless the run turns out to be done.

        It calls `check` while it waits. It raises `JobError` if there will be no next world.
        """
        while True:
            self._close_world()
            if (generation := self._await_generation(fault, check)) is None:
                return
            self.generation = generation
            self._settle(generation.start.mark)
            try:
                self.begin_try()
                generation.open(self._peers)
            except (JobError, OSError) as error:
                own = str(error).removeprefix("jaxcoll: ")
                fault = generation.fault("the start of the engine") or own
                continue
            finally:
                self._busy_since = math.inf
            if generation.rank == 0 and generation.start.news:
                _log.warning("jaxcoll: %s", generation.start.news)
            return

    def leave(self, error: BaseException | None = None) -> None:
        """After `error`, or else once the others have finished too."""
        if self.has_left:
            return
        self.has_left = True
        try:
            if error is None:
                pending.finish()
                how, has_raised = "has ended its program", False
            elif isinstance(error, Terminated):
                how, has_raised = "got SIGTERM", False
            else:
                how, has_raised = exceptions.describe(error), True
            generation = self.generation
            number = generation.start.generation if generation and generation.is_open else None
            self._send(m.Goodbye(text(how), has_raised, number))
            if generation:
                self._let_others_finish(generation, is_patient=error is None)
        finally:
            late_fault = self._close()
        if late_fault and error is None:
            raise late_fault

    def _let_others_finish(self, generation: Generation, *, is_patient: bool) -> None:
        generation.stop()
        deadline = math.inf if is_patient else time.monotonic() + self._timeout
        generation.wait_for_others(lambda: time.monotonic() < deadline)
        if tag("coordinator") in (generation.fault() or ""):
            with self._changed:  # Until the channel has noticed too, and so tells the peers.
                self._changed.wait_for(lambda: generation.aborted_because, self._timeout)

    def _close(self) -> JobError | None:
        self._closed.set()
        late_fault = self._close_world()
        if channel := self._channel:
            channel.close()  # It waits for the announcement, if the coordinator is lost.
        self._peers.close()
        if (world := worlds.peek()) and world.is_elastic:
            world.closed_because = _AFTER_LEAVING
        return late_fault

    def _close_world(self) -> JobError | None:
        generation, self.generation = self.generation, None
        self._busy_since = math.inf
        return generation.close() if generation else None

    def _await_generation(self, fault: str, check: Callable[[], None]) -> Generation | None:
        seconds = self.settings.start_timeout + self.settings.timeout
        deadline, is_ready = time.monotonic() + seconds, False
        self._newest = None
        while True:
            with self._changed:
                self._take_commit()
                generation, end, is_lost = self._newest, self._end, self._lost_because is not None
                if self.is_done or not (self.run or generation or self._is_founder()):
                    return None
                if is_ready and not (generation or end or is_lost):
                    self._changed.wait(_SLICE_SECONDS)
            if end:
                raise (JobError if end.is_failure else TooLate)(end.text)
            if generation:
                return generation
            if is_lost:
                self._ask_peers()
                if not self.is_done:
                    self._connect(check)
                is_ready = False
                continue
            check()
            if not is_ready:
                self._send(m.Ready(self.run, self.mark, self._candidate, text(fault)))
                is_ready = True
            elif time.monotonic() > deadline:
                raise JobError(
                    f"the job has not admitted this worker within {seconds:g} s. Check that its "
                    "members have reached jaxcoll.elastic.run(), or raise JAXCOLL_START_TIMEOUT."
                    + tag("timeout")
                )
            self._probe_barring_links()

    def _take_commit(self) -> m.Commit | None:
        commit, self._commit = self._commit, None
        if commit:
            self._settle(commit.mark)
            self.is_done = commit.is_done
        return commit

    def _settle(self, last: Mark | None) -> None:
        if last is not None and self._candidate == last:
            self.mark = last
            self._outcome = max(self._outcome, m.Outcome(last, False), key=_recency)
        self._candidate = None

    def _ask_peers(self) -> None:
        if self._candidate and (outcome := self._peers.outcome_of(self._candidate, self._timeout)):
            self._settle(outcome.mark)
            self.is_done = outcome.is_done

    def _probe_barring_links(self) -> None:
        """Up to the first that fails, since the next generation may be waiting for us."""
        ids = self._barred_from
        while ids:
            if not self._peers.reaches(id := ids.pop(0), self._timeout / 5):
                return ids.append(id)
            self._send(m.Reached(id))
        return None

    def _connect(self, check: Callable[[], None]) -> None:
        settings, deadline = self.settings, Deadline(self.settings.start_timeout)
        lost, timeout = self._lost_because, self._timeout
        if lost and self._channel:
            words = "jaxcoll: lost the coordinator at %s: %s. Trying again for up to %g s."
            _log.warning(words, self._channel.address, lost, settings.start_timeout)
        host, host_id = identity.host(settings)
        before = self._welcome
        hello = m.Hello(
            text(settings.job or ""),
            before.instance if before and (self.mark or self._candidate) else text(""),
            text(host),
            text(host_id),
            text(settings.rack or ""),
            settings.rank,
            settings.size,
            {text(name): text(value) for name, value in self._facts.items()},
        )
        for _ in range(_MAX_HELLOS):
            connection, address = finding.connect(
                settings, self._id, deadline, check, has_joined=before is not None
            )
            with self._changed:
                self._lost_because, self._barred_from = None, []
                try:
                    self._channel = Channel(connection, address, timeout, self._handle, self._lose)
                except OSError as error:
                    connection.close()
                    self._lost_because = str(error)
            self._send(hello)
            with self._changed:
                while self._welcome is before and not (self._end or self._lost_because):
                    self._changed.wait(_SLICE_SECONDS)
                if self._welcome is not before:
                    return
            if self._end:
                raise (JobError if self._end.is_failure else TooLate)(self._end.text)
        raise JobError(
            f"the coordinator at {address} does not admit elastic workers ({self._lost_because}). "
            "Start it, or rank 0, with JAXCOLL_ELASTIC=1 and the same jaxcoll." + tag("coordinator")
        )

    @property
    def _timeout(self) -> float:
        """The coordinator's, once we know it."""
        return (self._welcome or self.settings).heartbeat_timeout

    def _is_founder(self) -> bool:
        return self._welcome is not None and self._welcome.is_founder

    def _send(self, message: m.Message) -> None:
        if self._channel:
            self._channel.send(message)

    # On other threads.

    def _handle(self, channel: Channel, message: m.Message) -> None:
        with self._changed:
            generation = self._newest
            match message:
                case m.Commit():
                    self._commit, self._outcome = message, m.Outcome(message.mark, message.is_done)
                case m.Welcome():
                    self._welcome = message
                    channel.set_timeout(message.heartbeat_timeout)
                case m.Start() if self._welcome and self._id in message.workers:
                    self._newest = Generation(message, self._id, channel, self.settings)
                    self._barred_from = []
                    self._peers.forget_outcomes()
                case m.Abort():
                    if generation and generation.start.generation == message.generation:
                        generation.abort(message.text)
                case m.Barred():
                    _log.warning("jaxcoll: this worker is left out until it reaches the others.")
                    self._barred_from = message.workers
                case m.End():
                    self._end = message
                    channel.close()
                    if generation:
                        generation.abort(message.text)
                case _:
                    raise m.Malformed
            self._changed.notify_all()

    def _lose(self, channel: Channel, reason: str) -> None:
        with self._changed:
            self._lost_because = reason
            if self._newest:
                why = f"lost the coordinator at {channel.address}: {reason}.{tag('coordinator')}"
                self._newest.abort(why)
            self._changed.notify_all()
        self._peers.announce(self._outcome, self._timeout)

    def _watch_links(self) -> None:
        while not self._closed.wait(self._timeout / 5):
            since, generation = self._busy_since, self.generation
            if generation and time.monotonic() - since > self._timeout / 5:
                self._report_cuts(generation, since)

    def _report_cuts(self, generation: Generation, since: float) -> None:
        def is_wanted() -> bool:
            return self._busy_since == since and not generation.aborted_because

        workers = generation.start.workers
        cut = self._peers.unreachable(self._timeout, is_wanted)
        if (ranks := [workers.index(id) for id in cut if id in workers]) and is_wanted():
            self._send(m.Unreachable(generation.start.generation, ranks))


def _recency(outcome: m.Outcome) -> tuple[int, ...]:
    return outcome.mark or ()


_current: Member | None = None


def current() -> Member | None:
    return _current


def leave(error: BaseException | None = None) -> None:
    if _current is not None:
        _current.leave(error)


def join(settings: Settings) -> None:
    global _current
    _current = member = Member(settings)
    try:
        member.join()
    except BaseException as error:
        member.leave(error)
        raise
