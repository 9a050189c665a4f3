"""Finds the coordinator of an elastic job, or starts it."""

import contextlib
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jaxcoll._src.base.config import Address, Settings, ZooKeeperPath
from jaxcoll._src.base.errors import JobError, tag
from jaxcoll._src.runtime.coordinator import handshake, hosting
from jaxcoll._src.runtime.elastic import service
from jaxcoll._src.runtime.network import auth, interfaces, protocol, secret
from jaxcoll._src.runtime.rendezvous import client, launchers, namesakes, program, zookeeper
from jaxcoll._src.runtime.rendezvous.deadline import Deadline

if TYPE_CHECKING:  # It needs kazoo, which is optional.
    from jaxcoll._src.runtime.rendezvous.zookeeper_session import Session

_CONNECT_SECONDS = 5.0
_START_SECONDS = 60.0


def job_name(settings: Settings) -> str:
    """A user's jobs share a secret and may share a path, so unnamed ones differ by command."""
    if not program.is_unnamed(settings, settings.job):
        return settings.job or ""
    return secret.derive("", *namesakes.command()).hex()


def connect(
    settings: Settings, id: int, deadline: Deadline, check: Callable[[], None], *, has_joined: bool
) -> tuple[socket.socket, Address]:
    """Calls `check` before each try."""
    place = settings.coordinator
    assert place is not None
    if isinstance(place, ZooKeeperPath):
        with contextlib.closing(zookeeper.open_session(place, deadline)) as session:
            while True:
                check()
                if found := _ask_zookeeper(session, place, settings, id, deadline, has_joined):
                    return found
    is_first = settings.rank == 0 or launchers.may_host_coordinator()
    while True:
        check()
        if is_first and settings.size and not has_joined and interfaces.is_this_host(place.host):
            with contextlib.suppress(hosting.PortInUse), hosting.listen(place, "rank 0") as port:
                _start(port, settings)
        try:
            return _dial(place, settings, id), place
        except auth.WrongKey:
            raise JobError(client.explain_wrong_key(place, settings) + tag("coordinator")) from None
        except OSError as error:
            if has_joined and isinstance(error, ConnectionRefusedError):
                raise JobError(
                    f"the coordinator at {place} has ended, so the job cannot go on. Start it "
                    "again. With ZooKeeper in JAXCOLL_COORDINATOR, a job outlives its coordinator."
                    + tag("coordinator")
                ) from None
            deadline.pause(
                f"this worker could not reach the coordinator at {place} ({error})",
                "Check that `jaxcoll coordinator`, or rank 0 with JAXCOLL_RANK and JAXCOLL_SIZE, "
                "runs on that host, and that no firewall or other program is in the way",
            )


def _dial(address: Address, settings: Settings, id: int) -> socket.socket:
    return auth.connect(address, handshake.key(settings), service.route(id), _CONNECT_SECONDS)


def _ask_zookeeper(
    session: "Session",
    place: ZooKeeperPath,
    settings: Settings,
    id: int,
    deadline: Deadline,
    has_joined: bool,
) -> tuple[socket.socket, Address] | None:
    worker = client.Worker(settings, f"elastic {settings.job}", dict)
    node = zookeeper.node_of(place, worker)
    problem = "no job runs there"
    if (data := session.read(node)) is not None:
        try:
            for address in zookeeper.read_endpoint(data, worker).addresses():
                try:
                    return _dial(address, settings, id), address
                except OSError as error:
                    problem = f"{address}: {error}"
        except ConnectionError as error:
            problem = str(error)
    elif has_joined and session.read(node + service.RECORD_SUFFIX) is None:
        raise JobError(f"the job at {place} has ended without this worker.{tag('coordinator')}")
    # This node only spares the others the start of a process. The coordinator makes the real one.
    elif (has_joined or settings.size) and session.create(f"{node}-starting", b"%d" % id):
        endpoint, listener = zookeeper.prepare(place, worker)
        with listener:
            data = endpoint.signed(worker)
            _start(listener, settings, lease=[place.servers, place.path, node, data.decode()])
        session.delete(f"{node}-starting", b"%d" % id)
    deadline.pause(
        f"this worker could not join a job at {place} ({problem})",
        "Give the first workers JAXCOLL_SIZE, and all the same JAXCOLL_JOB and secret",
    )
    return None


def _start(listener: socket.socket, settings: Settings, **arguments: Any) -> None:
    """Returns once the coordinator serves, or has found another in its place."""
    entry = "jaxcoll._src.runtime.elastic.hosted"
    with hosting.spawn(entry, listener, settings, arguments) as child:
        child.settimeout(_START_SECONDS)
        with contextlib.suppress(OSError), child.makefile("rb") as output:
            if error := (protocol.decode(output.readline()) or {}).get("error"):
                raise JobError(error + tag("coordinator"))
