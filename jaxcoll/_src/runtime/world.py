"""A job as one process sees it, and the one that is current."""

import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Mapping
from typing import Any

from jaxcoll import _native
from jaxcoll._src.base import config
from jaxcoll._src.base.config import Settings
from jaxcoll._src.base.errors import JaxcollError, JobError, UsageError
from jaxcoll._src.compat import distributed
from jaxcoll._src.compat.assumptions import Assumptions
from jaxcoll._src.runtime import backend, members, recording, startup
from jaxcoll._src.runtime.backend import Backend
from jaxcoll._src.runtime.faults import interrupts
from jaxcoll._src.runtime.faults.monitor import FaultMonitor
from jaxcoll._src.runtime.jax_store import JaxStore
from jaxcoll._src.runtime.members import Job
from jaxcoll._src.runtime.network import interfaces
from jaxcoll._src.runtime.rendezvous import facts, launchers
from jaxcoll._src.runtime.startup import Session
from jaxcoll._src.runtime.store import LocalStore, SharedStore

_AFTER_SHUTDOWN = "after shutdown(). Call that last, or call init() again on every rank."
_BEFORE_ADMISSION = (
    "this worker joins an elastic job that is running, so no other makes the calls that come "
    "before jaxcoll.elastic.run(). Move them into the step, or leave them out: run() gives every "
    "worker the same state."
)
_START_GRACE_SECONDS = 2.0  # For a start in another thread to see that the world has closed.


@dataclasses.dataclass(eq=False, kw_only=True)
class World:
    """Owns all of a job's state. Once it is closed, the process can make another."""

    generation: int  # How many worlds these processes have had before. Equal on every rank.
    rank: int
    size: int
    settings: Settings
    monitor: FaultMonitor
    backends: Mapping[str, Backend]  # By platform.
    meet: Callable[["World"], Job]  # Learns where the ranks are. It waits for all of them.
    session: Session | None = None  # With our coordinator, if there is one.
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Those of init().
    is_initialized: bool = False  # False in a world that a call has made, without init().
    is_elastic: bool = False  # If so, the next generation may have other members.
    is_warm_up: bool = False  # A newcomer's, until it is admitted. It has no peers and no engine.
    closed_because: str | None = None
    # Whether JAX may hold a program that is right only while the world stays open, or closed.
    has_programs_to_recompile: bool = False
    pid: int = dataclasses.field(default_factory=os.getpid)  # A forked child takes no part.

    def __post_init__(self) -> None:
        self._job: Job | None = None
        self._job_lock = threading.Lock()
        self._starting = {platform: threading.Lock() for platform in self.backends}
        self._started: dict[str, Backend] = {}
        self._start_errors: dict[str, Exception] = {}
        self._is_recording = False

    @property
    def job(self) -> Job:
        """Without init(), the first use waits for the other ranks. See `job_for_lowering`."""
        if (
            self.size == 1 and not self.is_elastic
        ):  # Not kept, so that changes to the variables count.
            return self.meet(self)
        if self._job is None:
            with self._job_lock:
                self._job = self._job or self.meet(self)
        return self._job

    @property
    def job_for_lowering(self) -> Job | None:
        """Never waits. None without init(), even once the ranks have met: all must lower alike."""
        return self.job if self.size == 1 or self.is_initialized else None

    @property
    def has_met(self) -> bool:
        return self._job is not None

    @property
    def has_engines(self) -> bool:
        return bool(self._started)

    def check_open(self, action: str) -> None:
        if self.closed_because is not None:
            raise UsageError(f"{action} is not possible {self.closed_because}")

    def check_waiting(self, step: str) -> JaxcollError | None:
        """The reason why `step` should no longer wait for other ranks, if there is one."""
        if self.closed_because is not None:
            return UsageError(f"{step} is not possible {self.closed_because}")
        if _native.is_interrupted():
            return JobError(f"rank {self.rank} was interrupted by Ctrl-C in {step}.")
        return self.monitor.first_fault(step)

    def start(self, platform: str) -> None:
        """Starts the platform's engine, unless it runs already, has none, or is turned off."""
        if platform not in self.backends or self.settings.engine == "xla":
            return
        with self._starting[platform]:
            self.check_open("a collective")
            if self.is_warm_up:
                raise UsageError(_BEFORE_ADMISSION)
            if platform in self._start_errors:
                raise self._start_errors[platform]
            if platform in self._started:
                return
            try:
                job = self.job
                self._start_recording(job)
                self.backends[platform].start(job)
            except Exception as error:
                if self.size > 1:  # A second try would be out of step with the other ranks.
                    self._start_errors[platform] = error
                raise
            self._started[platform] = self.backends[platform]
            self.pid = os.getpid()
        if self.closed_because is not None:  # `stop` may have given up waiting for this start.
            self._stop_engine(platform)

    def check(self) -> None:
        """Raises a fault that an engine has met, if no call has reported it."""
        for started in list(self._started.values()):
            started.check()

    def stop(self) -> None:
        """Stops every engine, even if one raises, and tells the other ranks. It waits for none."""
        self.closed_because = self.closed_because or _AFTER_SHUTDOWN
        with contextlib.ExitStack() as steps:  # They run last first.
            steps.callback(self.monitor.leave)
            for platform in self.backends:
                steps.callback(self._stop_engine, platform)

    def close(self) -> None:
        """Stops, waits for the other ranks to stop, and frees what the world holds."""
        self.stop()
        late_fault = self.monitor.close()
        with contextlib.ExitStack() as steps:
            for each in self.backends.values():
                steps.callback(each.close)
        if late_fault is not None:
            raise late_fault

    def _start_recording(self, job: Job) -> None:
        with self._job_lock:
            if not self._is_recording:
                recording.start(job)
                self._is_recording = True

    def _stop_engine(self, platform: str) -> None:
        if self._starting[platform].acquire(timeout=_START_GRACE_SECONDS):
            self._starting[platform].release()
        if started := self._started.pop(platform, None):
            started.stop()


def alone(generation: int, arguments: Mapping[str, Any]) -> World:
    """The world of a job of one process."""
    store = LocalStore()
    return World(
        generation=generation,
        rank=0,
        size=1,
        settings=config.settings().with_arguments(**arguments),
        monitor=FaultMonitor(None),
        backends=backend.make_all(),
        meet=lambda world: members.alone(world.generation, world.settings, store, world.monitor),
        arguments=arguments,
    )


def over_jax(
    generation: int, settings: Settings, session: Session | None, connection: _native.Monitor | None
) -> World:
    """The world of `jax.distributed`'s processes. With no `session`, the program started that."""
    assert settings.rank is not None and settings.size is not None
    monitor = FaultMonitor(connection)
    if connection is not None and generation > 0:
        connection.rejoin(settings.timeout)

    def open_store() -> SharedStore:
        if monitor.connection is None:
            return JaxStore(settings, lambda step: world.check_waiting(step))
        return SharedStore(monitor.connection, settings, lambda step: world.check_waiting(step))

    store = open_store()

    def meet(world: World) -> Job:
        route = session.route if session else interfaces.route_to(distributed.coordinator_host())
        gather = functools.partial(facts.gather, world.settings, world.backends.values())
        compared = session is not None and generation == 0  # By the coordinator.
        uncompared = None if compared else gather
        job = members.introduce(
            generation, world.rank, world.settings, store, monitor, route, uncompared
        )
        if monitor.connection is None:
            monitor.connection = startup.connect_monitor(job)
            ours = open_store()
            ours.hosts = job.hosts
            job = dataclasses.replace(job, store=ours)
        if session is None:
            monitor.start_watchdog(job.rank, job.hosts, job.settings.timeout)
        return job

    world: World = World(
        generation=generation,
        rank=settings.rank,
        size=settings.size,
        settings=settings,
        monitor=monitor,
        backends=backend.make_all(),
        meet=meet,
        session=session,
    )
    return world


lock = threading.RLock()  # Held while the current world changes. Wait for no computation under it.
_current: World | None = None
# Called when a program needs a world and has joined no job. One of them may join it.
when_not_joined: list[Callable[[], None]] = []
# Called with each world that has become the current one.
after_install: list[Callable[[World], None]] = []


def peek() -> World | None:
    """The current world, open or closed, if the process has had one."""
    return _current


def install(world: World) -> World:
    """Makes `world` the current one."""
    global _current
    if _current is not None and _current.closed_because is None:
        _current.close()
    _current = world
    _native.set_running_job(world.generation, world.size)
    if world.is_elastic:
        _assumptions().after_change()
    for notify in after_install:
        notify(world)
    return world


def latest() -> World:
    """The current world, which may be closed. It makes one if the program needs no init().

    It asks no other rank, so one rank may call it alone.
    """
    if (world := _current) is not None and (world.size > 1 or world.is_elastic):
        return world
    if distributed.rank_and_size() is None:
        for join in when_not_joined:
            join()
    with lock:
        world = _current
        if world is not None and (world.size > 1 or world.is_elastic):
            return world
        arguments = world.arguments if world else {}
        settings = config.settings().with_arguments(**arguments)
        in_jax = distributed.rank_and_size()
        if in_jax and in_jax[1] > 1:
            settings = dataclasses.replace(settings, rank=in_jax[0], size=in_jax[1], elastic=False)
            return install(over_jax(0, settings, None, None))
        if not in_jax and (sign := launchers.sign_of_several_processes(settings)):
            raise UsageError(
                f"{sign} says that this is one of several processes, but it has not joined them. "
                "Call jaxcoll.init() before any JAX computation, or set JAXCOLL_SIZE=1 to run "
                "alone."
            )
        if world is None or world.closed_because is not None:
            world = install(alone(world.generation + 1 if world else 0, arguments))
        world.settings = settings
        return world


def current() -> World:
    """The world that a collective runs in. It never waits for another rank."""
    world = latest()
    world.check_open("a collective")
    return world


def job() -> Job:
    """Not for tracing or lowering: see `World.job`."""
    return current().job


def prepare_to_run(platform: str) -> None:
    """For the lowering of a call. It never waits for another rank."""
    world = current()
    if (
        world.size == 1 and not world.is_warm_up
    ):  # The first call would start it, but errors are clearer here.
        world.start(platform)
    else:
        interrupts.watch()


def check_engines() -> None:
    if _current is not None:
        _current.check()


def rank() -> int:
    """The index of this process, from 0 to `size() - 1`.

    It equals `jax.process_index()`, except in an elastic job, where it follows the members.
    """
    return read("rank()")


def size() -> int:
    """The number of processes in the job."""
    return read("size()")


# What follows the members of an elastic job.
_FACTS: dict[str, Callable[[World], int]] = {
    "rank()": lambda world: world.rank,
    "size()": lambda world: world.size,
    "local_rank()": lambda world: world.job.local_ranks.index(world.rank),
    "local_size()": lambda world: len(world.job.local_ranks),
    "the generation": lambda world: world.generation,
}


def read(fact: str) -> int:
    """In an elastic job, a function that is being traced is traced again when `fact` changes."""
    world = latest()
    return _assumptions().read(fact) if world.is_elastic else _FACTS[fact](world)


@functools.cache
def _assumptions() -> Assumptions:
    return Assumptions(lambda fact: _FACTS[fact](latest()))
