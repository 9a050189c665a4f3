"""The worlds of an elastic worker: one for each generation, and one in which to warm up."""

import dataclasses
import os
import threading
from collections.abc import Callable, Sequence

from jaxcoll import _native
from jaxcoll._src.base.config import Settings
from jaxcoll._src.base.errors import JaxcollError, JobError
from jaxcoll._src.runtime import backend, members, pending
from jaxcoll._src.runtime import world as worlds
from jaxcoll._src.runtime.coordinator import handshake
from jaxcoll._src.runtime.elastic import messages, service
from jaxcoll._src.runtime.elastic.channel import Channel
from jaxcoll._src.runtime.elastic.peers import Peers
from jaxcoll._src.runtime.faults.monitor import FaultMonitor
from jaxcoll._src.runtime.members import Job
from jaxcoll._src.runtime.network import auth, identity, interfaces
from jaxcoll._src.runtime.store import LocalStore, SharedStore
from jaxcoll._src.runtime.world import World

_BETWEEN_WORLDS = "while the members of an elastic job change. Make calls only in its step."


class Generation:
    """One that this worker is a member of. `abort` serves any thread."""

    def __init__(
        self, start: messages.Start, id: int, channel: Channel, settings: Settings
    ) -> None:
        self.start = start
        self.mark, self.holders = start.mark, start.holders  # These follow the commits.
        self.rank = start.workers.index(id)
        self.is_open = False
        self.aborted_because: str | None = None
        self._id, self._channel = id, channel
        self._settings = dataclasses.replace(settings, rank=self.rank, size=len(start.workers))
        self._monitor = FaultMonitor(None)
        self._aborting = threading.Lock()
        self._store: SharedStore | None = None
        self._world: World | None = None

    def open(self, peers: Peers) -> None:
        """Makes its world the current one, and starts the engine."""
        number, rank, settings = self.start.generation, self.rank, self._settings
        monitor = self._connect_monitor()
        store = self._store = SharedStore(monitor, settings, self._reason_to_stop)
        route = self._channel.route
        job = members.introduce(number, rank, settings, store, self._monitor, route, None)
        monitor.set_hosts(job.hosts)
        peers.meet(job, self.start.workers)
        self._world = _install(job)
        self._world.start("cpu")
        self.is_open = True

    def note_commit(self, mark: messages.Mark) -> None:
        self.mark, self.holders = mark, list(range(len(self.start.workers)))

    def abort(self, why: str) -> None:
        """Fails every call of this process."""
        with self._aborting:
            self.aborted_because = self.aborted_because or why
            if self._monitor.connection:
                self._monitor.connection.abort(why)

    def fault(self, step: str = "the step") -> str | None:
        found = self._monitor.first_fault(step)
        return found.args[0] if found else self.aborted_because

    def stop(self) -> None:
        """Makes no more calls, and lets the other ranks finish those that it has made."""
        if self._world:
            self._world.closed_because = self._world.closed_because or _BETWEEN_WORLDS
            self._world.stop()
            self._world.backends["cpu"].stop()  # Its start may have got halfway.
        self._monitor.finish()

    def wait_for_others(self, is_worthwhile: Callable[[], bool]) -> None:
        connection = self._monitor.connection
        while connection and is_worthwhile() and not connection.wait_for_others(0.05):
            pass  # Python handles signals in between.

    def close(self) -> JobError | None:
        """Gives a fault that shows only now, as when nobody has received a message."""
        late_fault = None
        self._monitor.finish()  # Or the others would take the end of the connection for a death.
        self.abort("the members of the job have changed.")
        if self._world:
            pending.finish()  # A call that had not begun would run in the next world.
            self.stop()
            try:
                self._world.close()
            except JobError as error:
                late_fault = error
        with self._aborting:
            self._monitor.connection = None
        if self._store:
            self._store.close()
            self._store = None
        return late_fault

    def _connect_monitor(self) -> _native.Monitor:
        channel, size = self._channel, len(self.start.workers)
        key, route = handshake.key(self._settings), service.route(self._id, self.start.generation)
        connection = auth.connect(channel.peer, key, route, channel.timeout)
        monitor = _native.Monitor.connect(
            connection.detach(), str(channel.address), self.rank, size, self._settings.timeout
        )
        with self._aborting:
            self._monitor.connection = monitor
        if self.aborted_because:
            self.abort(self.aborted_because)
        return monitor

    def _reason_to_stop(self, step: str) -> JaxcollError | None:
        fault = self.fault(step)
        return None if fault is None else JobError(fault)


def install_warm_up(welcome: messages.Welcome, settings: Settings) -> World:
    """As if this worker had joined, so that it compiles what it will need. It is never rank 0."""
    own = (*identity.host(settings), settings.rack or "")
    others: Sequence[Sequence[str]] = welcome.places
    hosts, host_ids, racks = zip(*(others or [own]), own, strict=True)
    rank, lo = len(hosts) - 1, interfaces.LO
    local_ranks = tuple(peer for peer, theirs in enumerate(host_ids) if theirs == host_ids[rank])
    place = (hosts, host_ids, local_ranks, racks, lo.name, lo.address)
    settings = dataclasses.replace(settings, rank=rank, size=rank + 1)
    job = Job(0, rank, rank + 1, *place, settings, LocalStore(), FaultMonitor(None), os.urandom(32))
    return _install(job, is_warm_up=True)


def _install(job: Job, *, is_warm_up: bool = False) -> World:
    world = World(
        generation=job.generation,
        rank=job.rank,
        size=job.size,
        settings=job.settings,
        monitor=job.monitor,
        backends={"cpu": backend.make_all()["cpu"]},  # Accelerators go through host memory.
        meet=lambda _: job,
        is_initialized=True,
        is_elastic=True,
        is_warm_up=is_warm_up,
    )
    with worlds.lock:
        return worlds.install(world)
