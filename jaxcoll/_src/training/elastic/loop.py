"""Runs steps so that each takes effect on all members, or on none."""

import contextlib
import dataclasses
import io
import logging
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Generic, TypeVar

import jax
import numpy as np

from jaxcoll._src.base import config
from jaxcoll._src.base.errors import JobError, UsageError
from jaxcoll._src.base.failure import failure
from jaxcoll._src.compat import donation
from jaxcoll._src.core import user_call
from jaxcoll._src.ops.objects import check_eager
from jaxcoll._src.ops.reduce import allreduce
from jaxcoll._src.runtime import lifecycle, pending, world
from jaxcoll._src.runtime.elastic import member as members
from jaxcoll._src.runtime.elastic.member import Member, Terminated, TooLate
from jaxcoll._src.runtime.elastic.messages import Mark
from jaxcoll._src.runtime.faults import verdict_socket
from jaxcoll._src.runtime.faults.verdict_socket import Note
from jaxcoll._src.training.elastic.errors import Interrupted, Left
from jaxcoll._src.training.elastic_state import (
    Outline,
    Snapshot,
    checksum_of,
    keep_freed_memory,
    transfer,
    warming_up,
)

State = TypeVar("State")

_log = logging.getLogger("jaxcoll")
_running = threading.Lock()


def run(
    step: Callable[[State], State],
    state: State,
    *,
    until: Callable[[State], Any],
    on_commit: Callable[[State], Any] | None = None,
) -> State:
    """Applies `step` to `state` until `until(state)` is true on some rank, and returns the state.

    In an elastic job, each step takes effect on all members, or on none and is then tried again
    by those that remain. In any other job it is a plain loop. Every rank calls it, outside `jit`.

    Args:
      step: gives the next state. It may make process-mode calls, inside or outside `jit`, and may
        donate its argument. It must leave the same state on every rank, except for the residuals
        of error feedback and the workers' own models in `local_steps`. It may run more than once
        for a step, and a newcomer first runs it alone to compile it, so all that must last belongs
        in the state.
      state: a pytree. In an elastic job, the first workers start from that of rank 0, and
        newcomers get the members'. If rank 0 fails before any other is known to have an equal
        state, the job ends with no step taken.
      until: asked before the first step, after each, and when the members change.
      on_commit: called on each member once a step has taken effect. Log and save there. It must
        not change the state, or make collective calls.

    Raises:
      Interrupted: the job cannot go on. The error holds the last good state.
      Left: this worker got SIGTERM, or came too late. It is a `SystemExit`.
      Exception: whatever this rank's `step` raised. The other ranks go on without it.
    """
    check_eager("elastic.run")
    functions = {"step": step, "until": until, "on_commit": on_commit}
    for name, function in functions.items():
        if not callable(function) and (name != "on_commit" or function is not None):
            raise UsageError(
                f"elastic.run got {name}={function!r:.60}. Pass a function of the state."
            )
    if not _running.acquire(blocking=False):
        raise UsageError("elastic.run was called while another was running. Call one at a time.")
    try:
        if config.settings().elastic and members.current() is None:
            lifecycle.init()
        program = _Program(step, until, on_commit or (lambda state: None))
        if not world.latest().is_elastic:
            return _run_fixed(program, state)
        member = members.current()
        assert member is not None
        if member.has_left:
            world.latest().check_open("elastic.run")
        return _Loop(member, program, state).run()
    finally:
        _running.release()


def is_warming_up() -> bool:
    """Whether this worker is a newcomer that has yet to be admitted, so that no step counts."""
    return world.latest().is_warm_up


@dataclasses.dataclass(frozen=True)
class _Program(Generic[State]):
    step: Callable[[State], State]
    until: Callable[[State], Any]
    on_commit: Callable[[State], Any]

    def advance(self, state: State) -> State:
        result = self.step(state)
        if result is None and state is not None:
            raise UsageError("the step of elastic.run returned None. Return the new state.")
        return result


def _run_fixed(program: _Program[State], state: State) -> State:
    def is_done() -> bool:
        own = bool(program.until(state))
        if world.current().size == 1:
            return own
        with user_call.describe("elastic.run"):
            return bool(allreduce(np.bool_(own), op="max"))

    while not is_done():
        state = program.advance(state)
        program.on_commit(state)
    return state


class _Loop(Generic[State]):
    def __init__(self, member: Member, program: _Program[State], state: State) -> None:
        self._member, self._program = member, program
        self._state = state
        self._is_stale = False  # Whether `_state` is of a try that has failed.
        self._good = Snapshot(state)
        self._steps = 0  # That led to `_good`.
        self._candidate: tuple[Mark, Snapshot, bool] | None = None  # True if it is a step's.
        self._is_commit_unreported = False
        self._outline = Outline.of(state)
        self._is_member = False

    def run(self) -> State:
        member = self._member
        member.begin_run()
        if self._good.has_views:
            keep_freed_memory()
            donation.decide_again()  # The step may have run before, with no state to keep.
        try:
            with self._noting_sigterm():
                pending.finish()  # This also compiles what a recovery needs.
                if world.latest().is_warm_up:
                    self._warm_up()
                self._run_generations()
            return self._state
        except Terminated as terminated:
            _log.warning("jaxcoll: this worker leaves the job, after SIGTERM.")
            member.leave(terminated)
            raise Left(128 + signal.SIGTERM, self._last_good(), self._steps) from None
        except BaseException as error:
            member.leave(error)
            raise

    def _run_generations(self) -> None:
        member, fault = self._member, ""
        is_open = member.generation is not None
        while True:
            if not is_open:
                self._regroup(fault)
            if member.is_done:
                return
            try:
                self._run_steps()
            except Exception as error:
                if isinstance(error, Terminated) or not member.is_fault(error):
                    _explain_if_old(error)
                    raise
            if member.is_done:
                return
            assert member.generation is not None
            is_open, fault = False, member.generation.fault() or ""

    def _regroup(self, fault: str) -> None:
        try:
            try:
                self._member.regroup(fault, self._check_sigterm)
            finally:
                self._settle()
        except Terminated:
            self._report_commit()
            raise
        except JobError as error:
            self._report_commit()
            if not isinstance(error, TooLate):
                raise Interrupted(error.args[0], self._last_good(), self._steps) from None
            _log.warning("%s", error)
            raise Left(0, self._last_good(), self._steps) from None
        self._last_good()
        self._report_commit()

    def _run_steps(self) -> None:
        """Until the generation ends. Its first round brings every member to one state."""
        member = self._member
        assert member.generation is not None
        number, mark = member.generation.start.generation, member.generation.mark
        if mark is None or mark.run < member.run:
            mark = Mark(number, member.run, 0)
        goes_on = self._try(mark, self._share)
        while goes_on:
            mark = Mark(number, member.run, mark.steps + 1)
            goes_on = self._try(mark, self._program.advance, is_step=True)

    def _try(self, mark: Mark, work: Callable[[State], State], *, is_step: bool = False) -> bool:
        """Gives whether the generation goes on."""
        self._member.begin_try()
        self._is_stale = True
        self._state = work(self._state)
        is_done = bool(self._program.until(self._state))
        self._candidate = mark, Snapshot(self._state), is_step
        with contextlib.suppress(jax.errors.JaxRuntimeError, ValueError):  # The vote looks.
            jax.effects_barrier()
        is_leaving = self._member.has_sigterm
        commit = self._member.vote(mark, is_done=is_done, is_leaving=is_leaving)
        if commit is None:
            return False
        self._settle()
        self._is_stale = False
        self._report_commit()
        if is_leaving and not commit.is_done:
            raise Terminated
        return not (commit.is_done or commit.is_last)

    def _share(self, state: State) -> State:
        generation = self._member.generation
        assert generation is not None
        ranks = range(len(generation.start.workers))
        if len(ranks) > 1 and not generation.holders:  # Only an equal state may replace rank 0's.
            self._member.state_first_checksum(checksum_of(state))
        receivers = [rank for rank in ranks if rank not in (generation.holders or [0])]
        return transfer(state, self._outline, 0, receivers, keep_residuals=not generation.holders)

    def _settle(self) -> None:
        """Makes the candidate the last good state, if it has taken effect."""
        candidate, self._candidate = self._candidate, None
        if candidate and candidate[0] == self._member.mark:
            mark, self._good, self._is_commit_unreported = candidate
            self._steps = mark.steps
            if not self._is_member:
                self._is_member = True
                verdict_socket.note(self._member.settings, Note.MEMBER)
            if self._member.is_done:
                verdict_socket.note(self._member.settings, Note.FINISHED)

    def _report_commit(self) -> None:
        if self._is_commit_unreported:
            self._is_commit_unreported = False
            self._program.on_commit(self._last_good())

    def _last_good(self) -> State:
        if self._is_stale:
            self._state, self._is_stale = self._good.restore(), False
        return self._state

    def _warm_up(self) -> None:
        """Compiles the step, with calls that reach no peer, so that nobody waits for that later."""
        self._is_stale = True
        try:
            # What it prints is of no step of the job.
            with warming_up(), contextlib.redirect_stdout(io.StringIO()):
                before = _types(self._state)
                state = self._program.advance(self._state)
                if _types(state) != before:  # As when a count began as a Python int.
                    kept = Snapshot(state)  # As for every step, which then compiles alike.
                    state = self._program.advance(kept.restore())
                self._program.until(state)
                jax.block_until_ready(state)
        except Exception as error:  # Made-up results may be the cause. A real error will recur.
            _log.info("jaxcoll: the step failed while this worker warmed up: %r", error)
        self._last_good()

    def _check_sigterm(self) -> None:
        if self._member.has_sigterm:
            raise Terminated

    @contextlib.contextmanager
    def _noting_sigterm(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def note(number: int, frame: FrameType | None) -> None:
            self._member.has_sigterm = True
            if callable(previous):
                previous(number, frame)

        previous = signal.getsignal(signal.SIGTERM)
        signal.signal(signal.SIGTERM, note)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL if previous is None else previous)


def _explain_if_old(error: Exception) -> None:
    blame = failure(error) if isinstance(error, jax.errors.JaxRuntimeError | ValueError) else None
    if blame and blame.kind in ("died", "left", "timeout", "coordinator"):
        error.add_note(
            "The job had recovered from this fault. The array comes from a try that failed, and "
            "was kept outside the state. Put it into the state, and read it in on_commit."
        )


def _types(state: Any) -> list[object]:
    return [
        (type(leaf), getattr(leaf, "aval", None), getattr(leaf, "committed", None))
        for leaf in jax.tree.leaves(state)
    ]
