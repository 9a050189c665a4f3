"""Tells whether this process's program is waiting inside JAX, where no fault reaches it.

That is where `lax.psum`, a barrier or Orbax waits for another rank. A program that sleeps,
computes or writes a checkpoint must never be taken for one that waits there.
"""

import dataclasses
import os
import re
import sys
import threading
import time
from types import FrameType

import jax

from jaxcoll import _native
from jaxcoll._src.compat import distributed, program_order

_IDLE_SHARE = 0.05  # Of a core. Our own threads and JAX's use less while all wait.
_PAUSE_SECONDS = 5.0  # A longer gap between samples means that this process was stopped.

_SYSTEM_LIBRARY = re.compile(r"(^|/)(libc[.-]|libpthread|libstdc\+\+|libgcc|ld-|linux-vdso)")
_JAX_LIBRARY = re.compile(r"/(jaxlib|jax_plugins|libtpu)/")
_STANDARD_LIBRARY = os.path.dirname(threading.__file__)
_MODULES_THAT_WAIT = ("threading.py", "queue.py", "concurrent/futures/", "asyncio/")


@dataclasses.dataclass(frozen=True)
class Wait:
    seconds: float  # For which the main thread has waited inside JAX, or for a thread that does.
    idle_seconds: float  # For which nothing in this process could have ended that wait.
    frame: FrameType  # Of a thread that is inside JAX.


class Sampler:
    def __init__(self) -> None:
        self._main = threading.main_thread()
        assert self._main.ident is not None
        self._main_clock = time.pthread_getcpuclockid(self._main.ident)
        self._position: tuple[FrameType, int] | None = None
        self._clocks = self._read_clocks()
        self._waiting_since = self._idle_since = time.monotonic()

    def reset(self) -> None:
        self._position = None

    def sample(self) -> Wait | None:
        """The wait that has lasted since the previous sample at least, if there is one."""
        frames = sys._current_frames()
        main = frames.get(self._main.ident or 0)
        position, self._position = self._position, (main, main.f_lasti) if main else None
        before, self._clocks = self._clocks, self._read_clocks()
        elapsed, main_cpu, cpu = (b - a for a, b in zip(before, self._clocks, strict=True))

        has_moved = position != self._position or main_cpu > _IDLE_SHARE * elapsed
        threads = {t: frames[t.ident] for t in threading.enumerate() if t.ident in frames}
        threads.pop(threading.current_thread(), None)
        in_jax = (
            []
            if has_moved or elapsed > _PAUSE_SECONDS
            else [thread for thread in threads if _waits_in_jax(thread)]
        )
        now = time.monotonic()
        if not in_jax or not (self._main in in_jax or (main and _waits_for_a_thread(main))):
            self._waiting_since = self._idle_since = now
            return None

        # Python would wait at exit for a thread that is no daemon, and main may be waiting for any.
        may_work = any(
            thread not in in_jax and not _waits_for_a_thread(frame)
            for thread, frame in threads.items()
            if not (thread.daemon and self._main in in_jax)
            and not thread.name.startswith("jaxcoll")
        )
        if may_work or cpu > _IDLE_SHARE * elapsed or _has_unseen_work(list(frames.values())):
            self._idle_since = now
        return Wait(now - self._waiting_since, now - self._idle_since, threads[in_jax[0]])

    def _read_clocks(self) -> tuple[float, float, float]:
        others = time.process_time() - time.thread_time()
        return time.monotonic(), time.clock_gettime(self._main_clock), others


def has_several_callers() -> bool:
    """Whether one thread may yet make a call while another waits in one.

    Of those that have made none, a daemon and a pool's idle worker are taken to make none.
    """
    callers = {threading.main_thread().ident, *program_order.calling_threads.copy()}
    threads = [thread for thread in threading.enumerate() if thread.ident in callers]
    others = {t.ident for t in threading.enumerate() if not t.daemon} - callers
    frames = sys._current_frames() if others else {}
    return len(threads) > 1 or any(
        not _waits_for_a_thread(frame) for ident, frame in frames.items() if ident in others
    )


def _waits_in_jax(thread: threading.Thread) -> bool:
    # After a fork, some Pythons leave the main thread with its parent's id.
    number = os.getpid() if thread is threading.main_thread() else thread.native_id
    libraries = _native.libraries_of_waiting_thread(number or 0)
    caller = next((name for name in libraries if not _SYSTEM_LIBRARY.search(name)), "")
    return bool(_JAX_LIBRARY.search(caller))


def _waits_for_a_thread(frame: FrameType) -> bool:
    if frame.f_code.co_name == "select" and frame.f_back:  # As an event loop that has no work.
        frame = frame.f_back
    module = frame.f_code.co_filename.removeprefix(_STANDARD_LIBRARY + "/")
    # `Thread.run` and a pool's `run` are the top frame of work that is a native function.
    runs_a_task = frame.f_code.co_name == "run" and not module.startswith("asyncio/")
    return module.startswith(_MODULES_THAT_WAIT) and not runs_a_task


def _has_unseen_work(frames: list[FrameType]) -> bool:
    """Whether JAX works without our CPU: in a compiler's process, a callback or an accelerator."""
    return (
        any(_is_jax(frame) and "compile" in frame.f_code.co_name for frame in frames)
        or any(_is_jax(_outermost(frame)) for frame in frames)
        or _accelerator_is_busy()
    )


def _accelerator_is_busy() -> bool:
    if not distributed.backends_started() or jax.default_backend() == "cpu":
        return False
    try:
        return not all(array.is_ready() for array in jax.live_arrays())
    except RuntimeError:  # Another thread has just deleted one, so the program is running.
        return True


def _is_jax(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(jax.__path__[0] + "/")


def _outermost(frame: FrameType) -> FrameType:
    while frame.f_back is not None:
        frame = frame.f_back
    return frame
