"""Starts a job on its hosts, and again after a failure."""

import asyncio
import contextlib
import dataclasses
import functools
import os
import secrets
import shlex
import signal
import socket
from collections.abc import Coroutine, Iterable, Iterator
from typing import Any

from jaxcoll._src.base.config import Address, Settings
from jaxcoll._src.base.errors import JobError
from jaxcoll._src.cli.run import environment, fleet, hosts, ranks, verdict
from jaxcoll._src.cli.run.connection import Connection
from jaxcoll._src.cli.run.elastic_supervisor import ElasticSupervisor
from jaxcoll._src.cli.run.fleet import Fleet
from jaxcoll._src.cli.run.hosts import Host
from jaxcoll._src.cli.run.output import Relay
from jaxcoll._src.cli.run.recruiter import Recruiter
from jaxcoll._src.cli.run.supervisor import FORWARDED_SIGNALS, POLL_SECONDS, Supervisor
from jaxcoll._src.cli.run.verdict import Verdict
from jaxcoll._src.runtime.network import protocol, secret

_FLUSH_SECONDS = 1.0  # For our reader to take the last output, once we are told to stop.
_START_SECONDS = 3.0
# A job that may restart gives up on a silent host this soon, and so does the host on the launcher.
_LEASE_SECONDS = 30.0
_LEASE_MARGIN_SECONDS = 3.0  # For the heartbeats' period, and for the kill.


@dataclasses.dataclass(frozen=True)
class Plan:
    command: list[str]
    script: str | None
    size: int
    hosts: list[Host]
    ssh: list[str]
    exports: dict[str, str]
    settings: Settings
    port: int  # 0 is any free one.
    max_restarts: int
    min_size: int | None  # With one, hosts that cannot be used are left out.
    grace: float  # Seconds between a signal that stops the job and SIGKILL.


def run(plan: Plan) -> int:
    """Runs the job to its end, and gives the launcher's exit status."""
    with _signals_recorded() as signals, _standard_input() as source:
        relay = Relay()
        try:
            return asyncio.run(_Job(plan, relay, signals, source).run())
        finally:
            relay.finish()
            # A pager may take its time over the rest, unless we were told to stop.
            while not relay.wait(_FLUSH_SECONDS) and not signals:
                pass


class _Stopped(Exception):
    """A signal came before the job had started."""


class _Job:
    def __init__(self, plan: Plan, relay: Relay, signals: list[int], source: int | None) -> None:
        self._plan, self._relay, self._signals, self._source = plan, relay, signals, source
        self._silence_limit = protocol.silence_limit(plan.settings.timeout)
        if plan.max_restarts:
            self._silence_limit = min(self._silence_limit, _LEASE_SECONDS)
        self._connections: list[Connection] = []  # Those with ranks, in the latest attempt.
        self._restarts = 0

    async def run(self) -> int:
        limit = self._plan.max_restarts
        while True:
            outcome = await self._attempt()
            self._relay.say(outcome.text)
            self._restarts += outcome.restarts
            if not outcome.failed or self._restarts > limit or self._relay.reader_gone:
                return outcome.status
            await self._wait_for_leases()
            if self._signals:
                return outcome.status
            self._relay.say(f"jaxcoll: restarting the job ({self._restarts} of {limit}).\n")

    async def _wait_for_leases(self) -> None:
        """Ranks on a host that is cut off must end first, or two attempts would write at once."""
        lost = [each for each in self._connections if each.remote and not each.has_finished]
        if not lost or self._signals:
            return
        seconds = self._silence_limit + _LEASE_MARGIN_SECONDS
        names = fleet.name_hosts([str(each.host) for each in lost])
        self._relay.say(f"jaxcoll: waiting {seconds:g} s, until the ranks on {names} have ended.\n")
        with contextlib.suppress(_Stopped):
            await self._unless_stopped(asyncio.sleep(seconds))

    async def _attempt(self) -> Verdict:
        plan = self._plan
        async with Fleet(plan.ssh, plan.exports, plan.settings, self._silence_limit) as agents:
            try:
                placement = await self._unless_stopped(self._connect(agents))
                self._connections = list(placement)
                public = plan.settings.elastic and any(h.name != "localhost" for h in plan.hosts)
                coordinator = await self._unless_stopped(
                    fleet.reserve_coordinator(list(placement), plan.port, public=public)
                )
                variables = self._variables(coordinator, sum(map(len, placement.values())))
                supervisor = self._supervise(agents, placement, coordinator, variables)
                # The ranks that have started should get the signal, so this may finish.
                await self._unless_stopped(self._start(placement, variables), _START_SECONDS)
            except _Stopped:
                return verdict.blame_signal(self._signals[0])
            return await supervisor.run(self._source if next(iter(placement)).remote else None)

    def _supervise(
        self,
        agents: Fleet,
        placement: dict[Connection, range],
        coordinator: Address,
        variables: dict[str, str | None],
    ) -> Supervisor:
        plan = self._plan
        if not plan.settings.elastic:
            return Supervisor(placement, self._relay, self._signals, plan.grace)

        async def start(host: Connection, number: int, founds: bool) -> None:
            placeless = {} if founds else dict.fromkeys(["JAXCOLL_RANK", "JAXCOLL_SIZE"])
            await self._start_on(host, [number], variables | placeless, None)

        connect = functools.partial(self._connect_to, agents, source=None)
        recruiter = Recruiter(plan.hosts, list(placement), coordinator, connect, start)
        self._relay.say(_how_to_add_a_worker(plan, coordinator))
        restarts = self._restarts, plan.max_restarts
        return ElasticSupervisor(
            placement, self._relay, self._signals, plan.grace, recruiter, *restarts
        )

    async def _unless_stopped(self, work: Coroutine[Any, Any, Any], grace: float = 0.0) -> Any:
        task = asyncio.create_task(work)
        while not task.done() and not self._signals:
            await asyncio.wait([task], timeout=POLL_SECONDS)
        await asyncio.wait([task], timeout=grace)
        if task.cancel():
            await asyncio.gather(task, return_exceptions=True)
            raise _Stopped
        return task.result()

    async def _connect_to(self, agents: Fleet, host: Host, source: int | None) -> Connection:
        connection = await agents.connect(host, source)
        script = self._plan.script and environment.portable(self._plan.script)
        program = environment.portable(self._plan.command[0])
        await connection.ask(ranks.check, program=program, script=script)
        return connection

    async def _connect(self, agents: Fleet) -> dict[Connection, range]:
        plan, usable = self._plan, list(self._plan.hosts)
        connections: dict[Host, Connection] = {}

        async def connect(host: Host) -> None:
            connections[host] = await self._connect_to(agents, host, self._source)

        size = plan.size
        while missing := [host for host in hosts.place(usable, size) if host not in connections]:
            _, errors = await fleet.gather(map(connect, missing))
            if not errors:
                break
            if plan.min_size is None:
                raise JobError(fleet.describe(errors))
            usable = [host for host in usable if all(host != error.host for error in errors)]
            size = min(plan.size, sum(host.slots for host in usable))
            if size < plan.min_size:
                raise JobError(
                    f"{fleet.describe(errors)}\njaxcoll: that leaves slots for {size} ranks, "
                    f"fewer than --min-np {plan.min_size}. Bring a host back, or lower it."
                )
            names = fleet.name_hosts([str(error.host) for error in errors])
            self._relay.say(
                f"jaxcoll: {fleet.describe(errors)}\n"
                f"jaxcoll: going on without {names}, with {size} of {plan.size} ranks.\n"
            )
        return {connections[host]: numbers for host, numbers in hosts.place(usable, size).items()}

    def _variables(self, coordinator: Address, size: int) -> dict[str, str | None]:
        variables: dict[str, str | None] = {
            "JAXCOLL_COORDINATOR": str(coordinator),
            "JAXCOLL_SIZE": str(size),
        }
        if self._plan.settings.elastic:  # The user's own, which a worker started by hand has too.
            variables[environment.SECRET] = secret.load(self._plan.settings)
        elif environment.SECRET not in os.environ:
            # A new one for each attempt, so that a rank left from the last cannot join.
            variables[environment.SECRET] = secrets.token_hex(32)
        return variables

    async def _start(
        self, placement: dict[Connection, range], variables: dict[str, str | None]
    ) -> None:
        relayed = self._source is not None and next(iter(placement)).remote
        _, errors = await fleet.gather(
            self._start_on(connection, numbers, variables, "relayed" if relayed else self._source)
            for connection, numbers in placement.items()
        )
        # Ranks may be running on a host that is lost now, so that is a failure of the job.
        lost = {connection.host for connection in placement if connection.lost}
        if errors := [error for error in errors if error.host not in lost]:
            raise JobError(fleet.describe(errors))

    async def _start_on(
        self,
        connection: Connection,
        numbers: Iterable[int],
        variables: dict[str, str | None],
        standard_input: int | str | None,
    ) -> None:
        await connection.ask(
            ranks.start,
            command=[environment.portable(word) for word in self._plan.command],
            ranks=list(numbers),
            environment=variables | connection.host.variables(),
            standard_input=standard_input,
        )


def _how_to_add_a_worker(plan: Plan, coordinator: Address) -> str:
    """Only jaxcoll's own settings appear with their values, and never the secret."""
    shared = {name: plan.exports[name] for name in plan.settings.shared() if name in plan.exports}
    variables = {"JAXCOLL_ELASTIC": "1", "JAXCOLL_COORDINATOR": str(coordinator), **shared}
    variables["PYTHONHASHSEED"] = environment.variables(plan.exports, remote=True)["PYTHONHASHSEED"]
    line = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
    is_local = coordinator.host == protocol.LOOPBACK
    text = (
        f"jaxcoll: to add a worker, run this on {plan.hosts[0] if is_local else 'any host'}:\n"
        f"  {line} {shlex.join(plan.command)}\n"
    )
    if is_local and plan.settings.secret is None:
        return text
    return f"{text}jaxcoll: {secret.how_to_share(plan.settings, socket.gethostname())}\n"


@contextlib.contextmanager
def _standard_input() -> Iterator[int | None]:
    """A copy of it for rank 0, but not of a terminal, which stops a reader in the background."""
    try:
        copy = None if os.isatty(0) else os.dup(0)
    except OSError:  # It is closed.
        copy = None
    try:
        yield copy
    finally:
        if copy is not None:
            os.close(copy)


@contextlib.contextmanager
def _signals_recorded() -> Iterator[list[int]]:
    received: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        numbers.append(signal.SIGHUP)
    before = {n: signal.signal(n, lambda number, _: received.append(number)) for n in numbers}
    before |= {n: signal.signal(n, lambda *_: None) for n in FORWARDED_SIGNALS}  # Until ranks run.
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
