"""Begins and ends the current world: init(), shutdown() and the exit handler."""

import atexit
import dataclasses
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

import jax

from jaxcoll import _native
from jaxcoll._src.base import config
from jaxcoll._src.base.config import Settings
from jaxcoll._src.base.errors import JobError, UsageError
from jaxcoll._src.compat import distributed, effects
from jaxcoll._src.runtime import backend as backends
from jaxcoll._src.runtime import pending, preemption, startup
from jaxcoll._src.runtime import world as worlds
from jaxcoll._src.runtime.elastic import member as elastic
from jaxcoll._src.runtime.faults import exceptions, interrupts
from jaxcoll._src.runtime.rendezvous import place
from jaxcoll._src.runtime.world import World

_AFTER_FAILED_INIT = "after a failed init(). Fix its cause and start the job again."

_joining = threading.Lock()


def init(
    coordinator: str | None = None,
    rank: int | None = None,
    size: int | None = None,
    *,
    timeout: float | None = None,
    intercept: bool | None = None,
    compression: str | None = None,
) -> None:
    """Joins the job, sets up `jax.distributed`, and starts JAX's back end and the engines.

    Every process calls it before its first JAX computation. It returns when all have come. A
    program of one process may skip it, and a second call does nothing. If the program has called
    `jax.distributed.initialize()`, that job is used. After `shutdown()`, it starts a new job of the
    same processes.

    It needs no arguments under srun, mpirun or torchrun, or on a TPU pod. Under `jaxcoll run`, a
    program that does not call it joins at its first use of JAX's back end.

    With `JAXCOLL_ELASTIC=1` it sets up no `jax.distributed`, and a worker that comes to a running
    job returns at once. See `jaxcoll.elastic.run`.

    Args:
      coordinator: `host:port` of `jaxcoll coordinator` or on the host of rank 0, or ZooKeeper's
        `zk://host:port/path`. Defaults to `JAXCOLL_COORDINATOR`, or what the launcher tells.
      rank: this process, from 0 to `size - 1`. Defaults to `JAXCOLL_RANK`, or the launcher's, or
        one that the coordinator assigns.
      size: the number of processes. Defaults to `JAXCOLL_SIZE`, or the launcher's or coordinator's.
      timeout: seconds after which a rank that is late for a collective is at fault. Defaults to
        `JAXCOLL_TIMEOUT`, or 600.
      intercept: whether the engines also carry the collectives that XLA runs between the CPUs of
        processes, as in a sharded `jit`. Defaults to `JAXCOLL_INTERCEPT`, or True.
      compression: "bf16", "fp16", "int8" or "fp8", for the sums of the parameters' gradients among
        those collectives, or "none". Defaults to `JAXCOLL_COMPRESSION`, or "none".

    Raises:
      ValueError: an argument or variable is missing, invalid or at odds with an earlier call, or
        JAX's back end has already started.
      RuntimeError: the job did not come together within `JAXCOLL_START_TIMEOUT`, or this JAX does
        not let jaxcoll carry XLA's collectives.
    """
    arguments = {"coordinator": coordinator, "rank": rank, "size": size, "timeout": timeout}
    arguments |= {"intercept": intercept, "compression": compression}
    given = [name for name, value in arguments.items() if value is not None]
    with worlds.lock, _joining:
        wanted = config.settings().with_arguments(**arguments)
        wanted.check_compression()
        before = worlds.peek()
        if before and before.is_initialized and before.closed_because is None:
            place.check_unchanged(before.settings, wanted, given)
            return

        if wanted.elastic and (settings := _find_elastic_job(wanted)):
            elastic.join(settings)
            interrupts.watch()
            return
        if before and before.size > 1 and before.closed_because is not None:
            world = _rejoin(before, wanted, given)
        elif before and before.session is not None:  # From connect().
            _settle(before, place.given_by_jax(wanted, before.rank, before.size))
            world = _start(before)
        elif in_jax := distributed.rank_and_size():
            settings = place.given_by_jax(wanted, *in_jax)
            world = _run_alone(arguments) if settings.size == 1 else _adopt(settings)
        else:
            settings, job_id = place.find(wanted)
            world = (
                _run_alone(arguments) if settings.size == 1 else _start(_connect(settings, job_id))
            )
        world.is_initialized = True
        if world.size > 1:
            interrupts.watch()
            world.monitor.start_watchdog(world.rank, world.job.hosts, world.settings.timeout)
            _start_or_close(world, backends.run_start_checks)


def connect(options: dict[str, Any]) -> None:
    """The half of init() that `jax.distributed.initialize(**options)` stands for.

    JAX's back end is left alone, so its options can still be set.
    """
    with worlds.lock, _joining:
        _connect(*place.find(config.settings()), **options)


def is_joining() -> bool:
    return _joining.locked()


def shutdown() -> None:
    """Finishes this process's pending calls, leaves the job, and waits for the other ranks.

    It also runs at exit, so few programs call it. The wait lasts as long as the others are alive,
    and Ctrl-C interrupts it. Afterwards a collective is an error until every rank has called
    `init()` again, unless this is the only process.
    """
    world = worlds.peek()
    if world is None or world.pid != os.getpid():
        return
    if world.is_elastic:
        elastic.leave()
        return
    _finish_pending(world)
    # A world that one rank made without init() or a call may not exist on the others.
    if world.size == 1 or world.has_met or world.closed_because:
        _leave(world)
        world.close()
        _forget_programs(world)


def local_rank() -> int:
    """The index of this process among those on its host."""
    return worlds.read("local_rank()")


def local_size() -> int:
    """The number of processes on this host."""
    return worlds.read("local_size()")


def engine() -> str:
    """The engine that runs collectives on JAX's default platform.

    Returns:
      "shm" between the CPUs of one host, "net" between those of several, "nccl" on NVIDIA GPUs, or
      "xla", which lowers every call to `jax.lax`.
    """
    world = worlds.latest()
    if world.settings.engine == "xla":
        return "xla"
    backend = world.backends.get("cpu" if world.is_elastic else distributed.platforms()[0])
    return backend.engine(world.job) if backend else "xla"


def _find_elastic_job(wanted: Settings) -> Settings | None:
    """Gives None for a program that runs alone, with no coordinator through which others join."""
    # Under `jaxcoll run`, a replacement must not take a rank from Slurm's variables.
    settings = wanted if wanted.launcher and wanted.coordinator else place.find(wanted)[0]
    if settings.coordinator is None:
        return None
    if (distributed.rank_and_size() or (0, 1))[1] > 1:
        raise UsageError(
            "an elastic job cannot use jax.distributed, whose processes are fixed. Leave out "
            "jax.distributed.initialize(), or JAXCOLL_ELASTIC."
        )
    if settings.engine == "xla":
        raise UsageError(
            "an elastic job needs jaxcoll's engines, since XLA cannot change its processes. Unset "
            "JAXCOLL_ENGINE."
        )
    if settings.size is not None and settings.min_size > settings.size:
        raise UsageError(
            f"JAXCOLL_MIN_SIZE={settings.min_size} is above the {settings.size} workers that begin "
            "the job. Lower it, or start more."
        )
    return settings


def _run_alone(given: dict[str, Any]) -> World:
    """Leaves JAX's back end alone, so its options can still be set. A call starts the engine."""
    arguments = given | {"coordinator": None, "rank": 0, "size": 1}
    if distributed.rank_and_size() is None:
        preemption.serve_alone()
    world = worlds.peek()
    if world is None or world.closed_because is not None:
        return worlds.install(worlds.alone(world.generation + 1 if world else 0, arguments))
    world.arguments = arguments
    return worlds.latest()


def _connect(settings: Settings, job_id: str, **options: Any) -> World:
    """Starts `jax.distributed` through our coordinator, which may choose the rank and the size."""
    session = startup.connect(settings, job_id)
    settings = dataclasses.replace(settings, rank=session.rank, size=session.size)
    world = worlds.install(worlds.over_jax(0, settings, session, session.connection))
    _start_or_close(world, lambda: startup.connect_jax(session, settings, options))
    return world


def _start(world: World) -> World:
    """Starts JAX's back ends and the engines of a world that has just connected."""
    session, settings = world.session, world.settings
    assert session is not None

    def start() -> None:
        startup.start_backends(session, settings, lambda: _assign_devices(world))
        startup.supervise(lambda: _start_engines(world), session, settings)

    _start_or_close(world, start)
    return world


def _adopt(settings: Settings) -> World:
    """Uses the `jax.distributed` that the program has started."""
    had_world = (before := worlds.peek()) is not None and before.size > 1
    world = worlds.latest()
    _settle(world, settings)
    # Some ranks may have lowered a function without knowing the hosts, or compiled one for Gloo.
    has_compiled = settings.intercepts and distributed.backends_started()
    if (world.job.has_several_hosts and had_world) or has_compiled:
        jax.clear_caches()
    if not distributed.backends_started():
        gloo_host = _assign_devices(world)
        if settings.intercepts:
            distributed.start_backends(gloo_host)
    _start_engines(world)
    return world


def _settle(world: World, settings: Settings) -> None:
    """Applies init()'s arguments to a world that was there before it."""
    if world.has_met:  # A collective came first, and its engine keeps the timeout that it has.
        place.check_unchanged(world.settings, settings, ["timeout", "intercept", "compression"])
    else:
        world.settings = settings


def _rejoin(before: World, wanted: Settings, given: list[str]) -> World:
    """JAX's back end cannot restart, so the next generation has the same processes and session."""
    if not before.has_met or not distributed.backends_started() or startup.is_stuck():
        before.check_open("init()")
    fixed = {name: getattr(before.settings, name) for name in ("coordinator", "rank", "size")}
    for name, value in fixed.items():
        if name in given and value not in (None, getattr(wanted, name)):
            raise UsageError(
                f"init() was given {name}={getattr(wanted, name)}, but JAX keeps the {name} "
                f"{value} for as long as the process lives. Leave the argument out, or start new "
                "processes."
            )
    if distributed.rank_and_size() != (before.rank, before.size):
        raise UsageError(
            "init() is not possible after jax.distributed.shutdown(), since JAX cannot join a "
            "second job. Leave that call out, or start new processes."
        )
    if before.settings.intercepts and not wanted.intercepts and before.job.has_several_hosts:
        raise UsageError(
            "init() cannot hand the collectives back to XLA, since Gloo has started where no other "
            "host can reach it. Start new processes, with JAXCOLL_INTERCEPT=0."
        )
    before.close()
    _forget_programs(before)
    settings = dataclasses.replace(wanted, **fixed)
    world = worlds.install(
        worlds.over_jax(before.generation + 1, settings, before.session, before.monitor.connection)
    )
    _start_or_close(world, lambda: _start_engines(world))
    if not before.is_initialized or _affects_lowering(before) != _affects_lowering(world):
        jax.clear_caches()
    return world


def _forget_programs(world: World) -> None:
    """On one host, XLA has its collectives back between shutdown() and the next init()."""
    if world.has_programs_to_recompile:
        jax.clear_caches()
        world.has_programs_to_recompile = False


def _affects_lowering(world: World) -> object:
    return world.settings.shared(), world.job.host_ids, world.job.racks


def _start_or_close(world: World, start: Callable[[], None]) -> None:
    try:
        start()
    except BaseException as error:
        world.closed_because = _AFTER_FAILED_INIT
        if cause := world.monitor.fail_to_start(error):
            raise cause from None
        raise


def _assign_devices(world: World) -> str:
    """Gives the address for Gloo. JAX insists on having it, even if it is to carry nothing."""
    for backend in world.backends.values():
        backend.assign_devices(world.job)
    return "127.0.0.1" if world.settings.intercepts else world.job.address


def _start_engines(world: World) -> None:
    default, *others = distributed.platforms()
    # Also beside an accelerator: a start needs every rank, and the first call may be a group's.
    if "cpu" in others:
        world.start("cpu")
    world.start(default)


def _start_for_call(platform: str) -> str:
    """A handler calls this, on XLA's thread, if its engine is not running. Gives the error."""
    try:
        world = worlds.current()
        if world.settings.engine == "xla":
            raise UsageError(
                "a program that was compiled for jaxcoll's engines ran with JAXCOLL_ENGINE=xla. "
                "Unset that, or compile the program again."
            )
        world.start(platform)
    except Exception as error:
        return str(error).removeprefix("jaxcoll: ") or repr(error)
    return ""


def _finish_pending(world: World) -> None:
    if world.closed_because is None:
        pending.finish()


def _leave(world: World) -> None:
    with worlds.lock:
        world.stop()


def _at_exit() -> None:
    """Leaves the wait for the other ranks to native code, which sees the exit status."""
    world = worlds.peek()
    if world is not None and world.session is not None:
        distributed.skip_shutdown()  # Also in a forked child, which shares the connection.
    uncaught = exceptions.uncaught()
    try:
        if world is not None and world.pid == os.getpid():
            _leave_at_exit(world, uncaught)
    finally:
        _native.set_engine_starter(None)  # Python is about to stop serving other threads.
    if uncaught is not None and startup.is_stuck():
        # If JAX's code returned to Python's in that thread during the teardown, it would abort.
        logging.shutdown()
        sys.stdout.flush()
        os._exit(128 + signal.SIGINT if isinstance(uncaught, KeyboardInterrupt) else 1)


def _leave_at_exit(world: World, uncaught: BaseException | None) -> None:
    if world.size == 1 and not (world.has_engines or world.is_elastic):
        return
    try:
        if world.is_elastic:
            elastic.leave(uncaught)
            return
        if uncaught is None:
            _finish_pending(world)
        else:
            world.monitor.fail(uncaught)
        _leave(world)
        if world.session is None and uncaught is None:
            world.monitor.finish()  # Now, because JAX's own exit handler will wait for the others.
    except KeyboardInterrupt as interrupt:
        world.monitor.fail(interrupt)
        _leave(world)
    except JobError as late_fault:  # No call is left to raise it, and results may have been wrong.
        print(late_fault, file=sys.stderr)
        _native.fail_at_exit()
    finally:
        effects.forget_tokens()


# At import, because a program of one process, or one that starts jax.distributed, needs no init().
distributed.reserve_cpu_thread()
_native.set_engine_starter(_start_for_call)
atexit.register(_at_exit)  # After JAX's own handlers, so that it runs while JAX still works.
