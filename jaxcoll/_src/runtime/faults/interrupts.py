"""Lets Ctrl-C interrupt a collective that blocks the main thread.

Python runs a signal's handler only between its own instructions, and most of JAX's waits are native
code. If Ctrl-C goes unanswered, the calls that wait therefore fail, which frees the main thread. A
program that has a handler of its own is left alone.
"""

import _thread
import contextlib
import functools
import gc
import os
import signal
import sys
import threading
import time
from types import FrameType

from jaxcoll import _native

_IDLE_SECONDS = 0.25
_RESEND_SECONDS = 0.01
_IDLE_SHARE = 0.01  # Of a core. A call that waits uses less.
_MAX_BUSY_SECONDS = 10.0
_MONITORING_TOOL = 4  # Python keeps the ids below 3 for debuggers, coverage and profilers.


def watch() -> None:
    """Wraps Python's handler. A notebook resets that for each cell, so lowering calls this too."""
    if threading.current_thread() is not threading.main_thread():
        return
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _handle_sigint)
    if signal.getsignal(signal.SIGINT) is _handle_sigint:
        _native.watch_sigint(_start_watcher())


def _handle_sigint(number: int, frame: FrameType | None) -> None:
    _native.note_sigint_answered()
    _stop_answering_at_exceptions()
    if frame and any(frame.f_code is getattr(each, "__code__", None) for each in gc.callbacks):
        # Python ignores an exception in a callback of the garbage collector, and JAX has one.
        _thread.start_new_thread(_resend, (number,))  # Unlike Thread, it takes no lock.
    else:
        signal.default_int_handler(number, frame)


def _answer_at_exceptions() -> None:
    """Makes KeyboardInterrupt replace the interrupted call's error: see interrupt_bindings.cc."""
    if sys.version_info >= (3, 12) and sys.monitoring.get_tool(_MONITORING_TOOL) is None:
        event = sys.monitoring.events.RAISE
        sys.monitoring.use_tool_id(_MONITORING_TOOL, __name__)
        sys.monitoring.register_callback(_MONITORING_TOOL, event, _native.run_signal_handlers)
        sys.monitoring.set_events(_MONITORING_TOOL, event)


def _stop_answering_at_exceptions() -> None:
    if sys.version_info >= (3, 12) and sys.monitoring.get_tool(_MONITORING_TOOL) == __name__:
        sys.monitoring.set_events(_MONITORING_TOOL, 0)
        sys.monitoring.free_tool_id(_MONITORING_TOOL)


def _resend(number: int) -> None:
    time.sleep(_RESEND_SECONDS)
    os.kill(os.getpid(), number)


@functools.cache
def _start_watcher() -> int:
    """Gives the descriptor that wakes it."""
    signals, waker = os.pipe()
    os.set_blocking(waker, False)
    main_thread_clock = time.pthread_getcpuclockid(threading.get_ident())

    def serve() -> None:
        while os.read(signals, 1024):
            _wait_until_idle(main_thread_clock)
            if _native.is_sigint_pending():
                _answer_at_exceptions()
            _native.interrupt_calls_if_unanswered()

    threading.Thread(target=serve, name="jaxcoll-interrupts", daemon=True).start()
    return waker


def _wait_until_idle(cpu_clock: int) -> None:
    """A thread that computes is not blocked by a call, and will answer by itself."""
    deadline = time.monotonic() + _MAX_BUSY_SECONDS
    while time.monotonic() < deadline:
        before = time.clock_gettime(cpu_clock)
        time.sleep(_IDLE_SECONDS)
        used = time.clock_gettime(cpu_clock) - before
        if used < _IDLE_SHARE * _IDLE_SECONDS and not _is_main_thread_runnable():
            return


def _is_main_thread_runnable() -> bool:
    with contextlib.suppress(OSError), open("/proc/self/stat", "rb") as status:
        return status.read().rpartition(b") ")[2].startswith(b"R")
    return False
