"""Meets the other ranks, and then brings JAX up."""

import concurrent.futures
import dataclasses
import math
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any

from jaxcoll import _native
from jaxcoll._src.base.config import Address, Settings, ZooKeeperPath
from jaxcoll._src.base.errors import JaxcollError, JobError, UsageError, tag
from jaxcoll._src.compat import distributed
from jaxcoll._src.runtime import backend, preemption
from jaxcoll._src.runtime.coordinator import handshake
from jaxcoll._src.runtime.faults import monitor
from jaxcoll._src.runtime.faults.monitor import FaultMonitor
from jaxcoll._src.runtime.members import Job
from jaxcoll._src.runtime.network import protocol, secret
from jaxcoll._src.runtime.rendezvous import facts, program, rendezvous, zookeeper
from jaxcoll._src.runtime.rendezvous.client import ServiceRoute, Worker
from jaxcoll._src.runtime.store import coordinator_is_silent

_LAST_CHANCE_SECONDS = 1.0
_THREAD_NAME = "jaxcoll-start"

_unfinished: list[concurrent.futures.Future[None]] = []


@dataclasses.dataclass(frozen=True)
class Session:
    """A process's ties to our coordinator. They outlast each world, as JAX's back end does."""

    connection: _native.Monitor
    coordinator: Address
    rank: int
    size: int
    service: ServiceRoute
    route: tuple[str, str] | None  # Our address and the coordinator's.


def connect(settings: Settings, job_id: str) -> Session:
    """Returns once every rank has reached the coordinator. Takes what `place.find` gives."""
    if distributed.backends_started():
        raise UsageError(
            "init() came after JAX had started its back end, which then cannot see the other "
            "processes. Call jaxcoll.init() before any JAX computation or jax.devices(), "
            "including those at the top level of imported modules."
        )
    if distributed.wants_tls():
        raise UsageError(
            "JAX is configured for mutual TLS, which jaxcoll's coordinator does not offer. "
            "Call jax.distributed.initialize() before jaxcoll.init()."
        )
    backends, job = backend.make_all().values(), settings.job or job_id
    secret.load(settings)  # So that a file that cannot be used is an error before any wait.
    of_program = program.facts(settings, job)
    worker = Worker(settings, job, lambda: facts.gather(settings, backends) | of_program)
    if isinstance(settings.coordinator, ZooKeeperPath):
        assert settings.size is not None
        met = zookeeper.meet(settings.coordinator, settings.size, worker)
    else:
        assert settings.coordinator is not None
        met = rendezvous.meet(settings.coordinator, worker)
    connection = monitor.connect(
        met.connection, met.coordinator, met.rank, met.size, settings.timeout
    )
    return Session(connection, met.coordinator, met.rank, met.size, met.service, met.route)


def connect_monitor(job: Job) -> _native.Monitor:
    """For a job that the program has started through `jax.distributed`. Every rank calls it."""
    key = job.key("coordinator").hex()
    settings = dataclasses.replace(job.settings, rank=job.rank, size=job.size, secret=key)
    met = rendezvous.meet_through_store(job.store, job.address, Worker(settings, "", dict))
    return monitor.connect(met.connection, met.coordinator, job.rank, job.size, settings.timeout)


def connect_jax(session: Session, settings: Settings, options: dict[str, Any]) -> None:
    """Connects `jax.distributed`, with further `options` for its `initialize`."""

    def start() -> None:
        relay = f"jaxcoll-{secrets.token_hex(16)}"
        address, route = session.service
        _native.relay_to_service(relay, *address, handshake.key(settings), *route)
        with preemption.service_starting():
            distributed.connect(str(address), relay, session.rank, session.size, options)

    _run_in_jax(start, session, settings)


def start_backends(session: Session, settings: Settings, prepare: Callable[[], str]) -> None:
    """Starts JAX's back ends, on the address that `prepare` gives."""
    _run_in_jax(lambda: distributed.start_backends(prepare()), session, settings)


def _run_in_jax(step: Callable[[], None], session: Session, settings: Settings) -> None:
    try:
        supervise(step, session, settings, time.monotonic() + settings.start_timeout)
    except JaxcollError:
        raise
    except Exception as error:
        raise JobError(f"JAX could not start on rank {session.rank}: {error}") from error


def supervise(
    step: Callable[[], None],
    session: Session,
    settings: Settings,
    deadline: float = math.inf,
) -> None:
    """Runs a step that waits in native code, blind to Ctrl-C and to what others suffer."""
    finished: concurrent.futures.Future[None] = concurrent.futures.Future()

    def run() -> None:
        try:
            step()
            finished.set_result(None)
        except Exception as error:
            finished.set_exception(error)

    _unfinished.append(finished)
    threading.Thread(target=run, name=_THREAD_NAME, daemon=True).start()
    while not concurrent.futures.wait([finished], timeout=0.1).done:
        error = _reason_to_give_up(session, settings, deadline)
        # The step may be about to end, or to find a better reason.
        if error and not concurrent.futures.wait([finished], _LAST_CHANCE_SECONDS).done:
            raise error
    finished.result()


def is_starting_thread() -> bool:
    return threading.current_thread().name == _THREAD_NAME


def is_stuck() -> bool:
    """Whether a step that was given up on still runs."""
    return bool(concurrent.futures.wait(_unfinished, timeout=0).not_done)


def _reason_to_give_up(session: Session, settings: Settings, deadline: float) -> JobError | None:
    faults = FaultMonitor(session.connection)
    if fault := faults.first_fault("init()"):
        return fault
    is_late, silence = time.monotonic() > deadline, session.connection.silence()
    if silence > protocol.QUIET_SECONDS and (is_late or silence > settings.start_timeout):
        return coordinator_is_silent(session.coordinator)
    if is_late and (fault := faults.blame_quiet_ranks()):
        return fault
    if time.monotonic() > deadline + protocol.QUIET_SECONDS + protocol.HEARTBEAT_SECONDS:
        return JobError(
            "every rank joined, but JAX did not start in time. Check that each can reach "
            f"{session.coordinator} through any firewall, or raise JAXCOLL_START_TIMEOUT."
            + tag("timeout")
        )
    return None
