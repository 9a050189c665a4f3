"""The coordinator: a process that admits ranks, and then hosts JAX's service and the fault server.

It outlives any rank, so it can tell all the others which failed first (xla_ffi/fault/server.h).
It ends when the last rank's connection closes. It imports jaxlib but not jax.
"""

import asyncio
import contextlib
import math
import socket
import time
from collections.abc import Callable, Coroutine

from jaxcoll import _native
from jaxcoll._src.base import differences
from jaxcoll._src.base.config import Settings
from jaxcoll._src.base.errors import JobError, tag
from jaxcoll._src.base.failure import read_tag
from jaxcoll._src.base.naming import name_ranks
from jaxcoll._src.runtime.coordinator import handshake
from jaxcoll._src.runtime.coordinator.connection import Connection, usable_files
from jaxcoll._src.runtime.coordinator.roster import Roster
from jaxcoll._src.runtime.coordinator.service import Service
from jaxcoll._src.runtime.faults import verdict_socket
from jaxcoll._src.runtime.network import auth, protocol, secret

_HELLO_SECONDS = 30.0
_MAX_REFUSALS_REPORTED = 32
_DEADLINE_CHECK_SECONDS = 0.5


class Coordinator:
    def __init__(
        self,
        listener: socket.socket,
        size: int,
        settings: Settings,
        *,
        hosts_service: bool = True,
        report: Callable[[str], None] = lambda text: None,
    ) -> None:
        """Without `hosts_service`, the program has started JAX's service itself."""
        # A rank's connection, and then its copy or the three sockets of its way to JAX's service.
        if (short := size * (4 if hosts_service else 2) - usable_files()) > 0:
            raise JobError(
                f"the coordinator of {size} ranks needs {short} more open files than it may have. "
                "Raise the hard limit (`ulimit -Hn`) on its host." + tag("usage")
            )
        self.first_fault = ""
        self._listener = listener
        self._settings = settings
        self._key = handshake.key(settings)
        self._hosts_service = hosts_service
        self._report = report
        self._roster = Roster(size)
        self._members: list[Connection] = []  # In the roster's order, and by rank once it is full.
        self._sockets: dict[Connection, socket.socket] = {}  # For the fault server.
        self._tasks: set[asyncio.Task[None]] = set()
        self._facts: dict[int, dict[str, str]] = {}
        self._join_deadline = math.inf
        self._settled = asyncio.Event()  # Whether the job starts is decided.
        self._error: str | None = None  # Why the job will not start.
        self._last_refusal = ""
        self._reported: set[str] = set()
        self._service: Service | None = None
        self._fault_server: _native.FaultServer | None = None

    async def run(self, parent: socket.socket | None = None) -> None:
        """Serves the job to its end. Raises if it never starts.

        `parent` is connected to the worker that started us, so its death is never missed.
        """
        if parent is None:
            self._join_deadline = time.monotonic() + self._settings.start_timeout
        else:  # It is admitted first, so that a duplicate cannot take its rank.
            await self._admit_parent(await Connection.over(parent.dup()))
        soon = asyncio.get_running_loop().call_soon_threadsafe
        with auth.Listener(
            self._listener,
            self._key,
            handshake.LISTENER_ID,
            lambda connection, route: soon(self._accept, connection, route),
            lambda host: soon(self._note_wrong_key, host),
            expected=self._roster.size,
        ):
            await self._serve_job()

    async def _serve_job(self) -> None:
        while not self._settled.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._settled.wait(), _DEADLINE_CHECK_SECONDS)
            if time.monotonic() > self._join_deadline:
                self._call_off(self._explain_lateness())
        if self._error is None and self._hosts_service:
            try:
                self._service = Service(self._roster.size)
            except JobError as error:
                self._error = error.args[0]
        if self._error is not None:
            self._tell_launcher(self._error)
            await self._say_last(protocol.encode_error(self._error))
            raise JobError(self._error)
        await self._say_last(protocol.encode(service=self._service.id if self._service else 0))
        self._fault_server = self._make_fault_server()
        self._report("the job has started")
        await asyncio.to_thread(self._fault_server.run)  # Meanwhile, latecomers are refused.

    def stop(self, error: str) -> None:
        """Makes `run` return, or raise `error` here and in init() if the job has not started."""
        self._call_off(error)
        if self._fault_server is not None:
            self._fault_server.stop()

    def _call_off(self, error: str) -> None:
        if not self._settled.is_set():
            self._error = error
            self._settled.set()

    async def _admit_parent(self, client: Connection) -> None:
        if not await self._admit(client, None):
            raise JobError("the worker that started the coordinator was not admitted.")
        self._spawn(self._follow(client))

    def _accept(self, connection: socket.socket, route: auth.Route) -> None:
        async def join() -> None:
            client = await Connection.over(connection)
            if await self._admit(client, route):
                await self._follow(client)

        if route.channel == handshake.JOIN_CHANNEL:
            self._spawn(join())
        elif self._service and route == handshake.route_to_service(self._service.id):
            self._spawn(self._service.serve(connection))
        else:
            connection.close()

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)  # The event loop keeps only a weak reference.
        task.add_done_callback(self._tasks.discard)

    async def _admit(self, client: Connection, route: auth.Route | None) -> bool:
        try:
            hello = await _read_hello(client, route)
            if hello is not None:
                self._roster.admit(hello)
        except handshake.Refusal as refusal:
            self._note_refusal(str(refusal))
            client.send(protocol.encode_error(str(refusal), other_job=refusal.other_job))
            hello = None
        if hello is None:
            await client.close()
            return False

        client.worker = hello
        self._members.append(client)
        client.send(protocol.encode(admitted=True))
        self._report(f"{client.worker} joined, {len(self._members)} of {self._roster.size}")
        self._join_deadline = min(
            self._join_deadline, time.monotonic() + client.worker.seconds_left
        )
        if self._roster.is_full:
            self._give_ranks()
        return True

    async def _follow(self, member: Connection) -> None:
        """Until the job starts."""
        with contextlib.suppress(OSError):  # It has ended already.
            self._sockets[member] = member.copy_socket()
            while (line := await member.read_line()) is not None:
                if member.rank is not None:
                    self._compare(member.rank, line)
        self._call_off(
            f"{member} ended while the job was starting. Look for the cause in its output."
            + tag("died", member.known_ranks)
        )

    def _note_wrong_key(self, host: str) -> None:
        self._note_refusal(f"a process at {protocol.plain_ip(host)} has another secret.")

    def _note_refusal(self, text: str) -> None:
        self._last_refusal = text
        # Strangers must not be able to fill the output, and so to block us.
        if text not in self._reported and len(self._reported) < _MAX_REFUSALS_REPORTED:
            self._reported.add(text)
            self._report(f"refused: {text}")

    def _give_ranks(self) -> None:
        by_rank = dict(zip(self._roster.ranks(), self._members, strict=True))
        self._members = [by_rank[rank] for rank in range(len(by_rank))]
        for rank, member in enumerate(self._members):
            member.rank = rank
            member.send(protocol.encode(rank=rank, size=len(by_rank)))

    def _compare(self, rank: int, line: bytes) -> None:
        # Here, and not through JAX's service, which a different jaxlib may be unable to talk to.
        facts = (protocol.decode(line) or {}).get("facts")
        if not isinstance(facts, dict) or not all(
            map(handshake.is_text, [*facts, *facts.values()])
        ):
            self._call_off(
                f"{self._members[rank]} did not state its versions. Install jaxcoll there again."
            )
            return
        self._facts[rank] = facts
        if len(self._facts) == self._roster.size:
            by_rank = [self._facts[rank] for rank in range(self._roster.size)]
            if table := differences.table(by_rank, self._hosts()):
                self._call_off(table)
            self._settled.set()

    def _explain_lateness(self) -> str:
        if self._roster.is_full:
            silent = set(range(self._roster.size)).difference(self._facts)
            return (
                f"{name_ranks(silent, self._hosts())} joined, but then did not answer in time. "
                "Check that no process is stopped, or raise JAXCOLL_START_TIMEOUT."
                + tag("timeout", silent)
            )
        refused = f"\nA worker was refused: {self._last_refusal}" if self._last_refusal else ""
        return (
            f"{self._roster.absence()}. Check that each was started with the same "
            "JAXCOLL_COORDINATOR and can reach the coordinator, or raise JAXCOLL_START_TIMEOUT. "
            f"All need one secret. {secret.how_to_share(self._settings, socket.gethostname())}"
            + refused
            + tag("timeout", self._roster.absent_ranks())
        )

    async def _say_last(self, line: bytes) -> None:
        """Ends the handshake. Nothing that a rank sends afterwards is read here."""
        for member in self._members:
            member.stop_reading()
            member.send(line)
        await asyncio.gather(*(member.close() for member in self._members))

    def _make_fault_server(self) -> _native.FaultServer:
        # The kernel acknowledges for a stopped process, so this drops only hosts that are gone.
        limit = int(min(protocol.silence_limit(self._settings.timeout) * 1000, 2**31 - 1))
        for member in filter(lambda member: member.remote, self._members):
            self._sockets[member].setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, limit)
        ranks = [(self._sockets[member].detach(), member.remote) for member in self._members]
        return _native.FaultServer(ranks, self._hosts(), self._settings.timeout, self._note_verdict)

    def _note_verdict(self, verdict: bytes) -> None:
        lines = verdict.decode(errors="replace").split("\n")
        text = "\n".join("".join(filter(str.isprintable, line)) for line in lines)
        self._tell_launcher(text)
        found = read_tag(text)
        if found and found.kind in ("died", "left"):
            text = f"{name_ranks(found.ranks, self._hosts())} failed first.\n{text}"
        self.first_fault = self.first_fault or text

    def _tell_launcher(self, error: str) -> None:
        if self._settings.launcher is not None and (found := read_tag(error)):
            verdict_socket.send(self._settings.launcher, found)

    def _hosts(self) -> list[str]:
        return [member.worker.host for member in self._members if member.worker]


def serve(
    listener: socket.socket,
    parent: socket.socket,
    settings: Settings,
    size: int,
    hosts_service: bool,
) -> None:
    """In the process that the worker at the other end of `parent` has started."""
    asyncio.run(Coordinator(listener, size, settings, hosts_service=hosts_service).run(parent))


async def _read_hello(client: Connection, route: auth.Route | None) -> handshake.Hello | None:
    try:
        line = await asyncio.wait_for(client.read_line(), _HELLO_SECONDS)
    except TimeoutError:
        return None
    hello = handshake.read(line or b"")
    return hello if hello and route in (None, handshake.route_to_join(hello.job)) else None
