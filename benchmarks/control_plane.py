"""Times the real coordinator with thousands of light clients, on loopback.

    python benchmarks/control_plane.py [--sizes 410 4096] [--runs 3]

Rank 0 is a real rank's rendezvous, monitor and store. The others share one thread, and speak the
same protocol, as ranks of hosts of eight would:

  join   The handshake, the ranks and versions, a way to JAX's service, and every step of the store
         with which the net engine starts. JAX's own start-up is not included.
  warn   All wait in a ring for one late rank, and the coordinator names it to each.
  death  That rank's connection ends, and the coordinator tells all others.

A client compares each table with the first one that came, and does not parse it.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import dataclasses
import itertools
import json
import os
import random
import re
import secrets
import select
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import psutil

from jaxcoll import _native
from jaxcoll._src.base.config import Address, Settings
from jaxcoll._src.runtime import backend
from jaxcoll._src.runtime.coordinator import connection, handshake
from jaxcoll._src.runtime.faults.monitor import FaultMonitor
from jaxcoll._src.runtime.network import auth, protocol
from jaxcoll._src.runtime.rendezvous import facts, rendezvous
from jaxcoll._src.runtime.rendezvous.client import Worker
from jaxcoll._src.runtime.store import SharedStore

RANKS_PER_HOST = 8
LIMIT_SECONDS = 120.0
PHASES = ("join", "warn", "death")
SLOW = 6  # Symptom::kSlow in xla_ffi/fault/protocol.h.

Step = tuple[str, str, Any]  # A method of the store, its key, and a value or its writer.
Work = Generator[socket.socket, None, Any]  # It yields the socket from which it must read.


def host_of(rank: int) -> str:
    return f"node-{rank // RANKS_PER_HOST:04}"


def store_steps(rank: int, size: int) -> list[Step]:
    """What a rank does with its store in init()."""
    number, owner = rank // RANKS_PER_HOST, rank - rank % RANKS_PER_HOST
    host, address = host_of(rank), f"10.0.{number // 250}.{number % 250 + 1}"
    boot = uuid.UUID(int=random.Random(host).getrandbits(128))
    ports = iter(random.Random(rank).sample(range(32768, 61000), 3))

    def exchange(name: str, value: object) -> Step:
        return "exchange", name, json.dumps(value).encode()

    def from_one(key: str, writer: int, value: bytes) -> list[Step]:
        return [("put", key, value)] * (rank == writer) + [("get", key, writer)]

    def share_file(purpose: str) -> list[Step]:
        offer, done = f"{purpose} of rank {owner}", f"rank {owner} handed out {purpose}"
        if rank != owner:
            asked = ("put", f"rank {rank} asked for {purpose}", b"")
            return [("get", offer, owner), asked, ("get", done, owner)]
        others = range(owner + 1, min(owner + RANKS_PER_HOST, size))
        waits = [("get", f"rank {other} asked for {purpose}", other) for other in others]
        return [("put", offer, os.urandom(32)), *waits, ("put", done, b"")]

    route = [address, "10.0.0.1"]
    return [
        *from_one("nonce", 0, os.urandom(32)),
        exchange("members", [host, f"{host}/{boot}", "", f"{boot}/4026531840", route]),
        exchange("interfaces", ""),
        exchange("addresses", {"interface": "eth0", "address": address, "port": next(ports)}),
        exchange("reachability", []),
        exchange("GPUs", []),
        *from_one("name of the job", 0, b"20300101-000000-0123456789ab"),
        *share_file("messages"),
        exchange("messages", {"address": address, "port": next(ports)}),
        exchange("RDMA ports", ""),
        exchange("network", {"listener": [address, next(ports), 2]}),
        exchange("paths", 0),
        *share_file("collectives"),
        exchange("shared memory attached", ""),
    ]


@dataclasses.dataclass
class Result:
    seconds: dict = dataclasses.field(default_factory=dict)  # By phase.
    coordinator_seconds: dict = dataclasses.field(default_factory=dict)  # Of CPU time.
    # Of the light clients together, by phase. Heartbeats do not count.
    messages: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    bytes: collections.Counter = dataclasses.field(default_factory=collections.Counter)


class Client:
    """A light rank."""

    def __init__(self, crowd: "Crowd", rank: int) -> None:
        self.crowd, self.rank = crowd, rank
        self.socket, self.unread = None, b""

    def join(self) -> Work:
        crowd, host = self.crowd, host_of(self.rank)
        self.socket = yield from self.connect(handshake.route_to_join(""))
        hello = handshake.Hello(self.rank, crowd.size, host, host, "", "", LIMIT_SECONDS)
        self.write(hello.write())
        assert protocol.decode((yield from self.read()))["admitted"]
        assert protocol.decode((yield from self.read()))["rank"] == self.rank
        self.write(crowd.facts_line)
        service_id = protocol.decode((yield from self.read()))["service"]
        crowd.beating.add(self.socket)
        service = yield from self.connect(handshake.route_to_service(service_id))
        yield service
        assert service.recv(4096)  # gRPC speaks first.

        for method, key, value in store_steps(self.rank, crowd.size):
            if method == "put":
                self.send("put", f"value/{key}", value)
            elif method == "get":
                self.send("get", f"value/{key}")
                yield from self.receive("value")
            else:
                yield from self.exchange(f"exchange/{key}/1", value)

    def exchange(self, key: str, value: bytes) -> Work:
        for number in itertools.count():
            self.send("get", f"{key}/{number}")
            if number == 0:
                self.send("offer", key, value)
            _, piece = yield from self.receive("value")
            assert piece == self.crowd.pieces.setdefault((key, number), piece)
            if not piece.startswith(b"+"):
                assert piece.startswith(b"."), piece
                return

    def wait_in_a_call(self) -> Work:
        size, timeout = self.crowd.size, 600 * 10**6
        self.send("group", 1, size, f"0-{size - 1}")
        self.send("calls", 1, 7)
        report = (0, 1, 7, 0, self.rank + 1, 0, timeout, 0, "allreduce #7", "float32[8] sum", "")
        self.send("report", SLOW - 1, *report)
        self.send("standing", 0, "", "", 0, "")
        self.send("absent", "")  # Its answer shows that the coordinator has read all this.
        yield from self.receive("absent")
        self.report = report

    def warn(self) -> Work:
        self.send("report", SLOW, *self.report)
        (text,) = yield from self.receive("warning")
        assert b" for rank %d (" % (self.crowd.size - 1) in text, text

    def hear_of_death(self) -> Work:
        (text,) = yield from self.receive("verdict")
        assert text.endswith(b"[kind=died ranks=%d]" % (self.crowd.size - 1)), text

    def connect(self, route: auth.Route) -> Work:
        """As auth.connect, but all clients are in the handshake at once."""
        key = self.crowd.key
        link = self.crowd.enter_context(socket.socket())
        link.connect(self.crowd.address)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        hello = auth._HELLO.pack(auth._PROTOCOL, *route, os.urandom(32))
        link.sendall(hello + auth._sign(key, auth._HELLO_LABEL, hello))
        yield link
        challenge = link.recv(32)
        link.sendall(auth._sign(key, auth._CONNECTOR_LABEL, hello, challenge))
        yield link
        assert link.recv(32) == auth._sign(key, auth._LISTENER_LABEL, hello, challenge)
        return link

    def send(self, *fields: object) -> None:
        escaped = (
            re.sub(rb"[\\\t\n]", lambda m: repr(m[0])[2:-1].encode(), field)
            if isinstance(field, bytes)
            else str(field).encode()
            for field in fields
        )
        self.write(b"\t".join(escaped))

    def receive(self, word: str) -> Work:
        found, _, *fields = (yield from self.read()).split(b"\t")
        assert found == word.encode(), (found, fields)
        return fields

    def write(self, line: bytes) -> None:
        self.crowd.count(line)
        self.socket.sendall(line + b"\n")

    def read(self) -> Work:
        while True:
            while b"\n" not in self.unread:
                yield self.socket
                more = self.socket.recv(1 << 16)
                assert more, f"the coordinator hung up on rank {self.rank}"
                self.unread += more
            line, _, self.unread = self.unread.partition(b"\n")
            if not line.startswith(b"heartbeat"):
                self.crowd.count(line)
                return line


class Crowd(contextlib.ExitStack):
    """A coordinator, and its job."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size, self.result, self.phase = size, Result(), None
        self.settings = Settings(rank=0, size=size, host_id=host_of(0), secret=secrets.token_hex())
        self.key = handshake.key(self.settings)
        self.facts = facts.gather(self.settings, backend.make_all().values())
        self.facts_line = protocol.encode(facts=self.facts)
        self.pieces, self.beating, self.next_beat = {}, set(), 0.0

    def run(self) -> Result:
        connection.allow_many_files()
        self.start_coordinator()
        *survivors, victim = clients = [Client(self, rank) for rank in range(1, self.size)]
        with self.timing("join"), concurrent.futures.ThreadPoolExecutor(1) as thread:
            joined = thread.submit(self.join_as_rank_0)
            try:
                self.serve(client.join() for client in clients)
            except BaseException:
                self.coordinator.kill()
                raise
            monitor = joined.result()
        self.serve(client.wait_in_a_call() for client in survivors)
        with self.timing("warn"):
            self.serve(client.warn() for client in survivors)
        with self.timing("death"):
            self.beating.remove(victim.socket)
            victim.socket.close()
            self.serve(client.hear_of_death() for client in survivors)
        monitor.abort("the benchmark is over.")
        return self.result

    def start_coordinator(self) -> None:
        reserved = self.enter_context(socket.socket())
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind((protocol.LOOPBACK, 0))
        self.address = Address(*reserved.getsockname())
        log = self.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        command = [sys.executable, "-m", "jaxcoll", "coordinator", f"--np={self.size}"]
        variables = {**os.environ, "JAXCOLL_SECRET": self.settings.secret}
        self.coordinator = self.enter_context(
            subprocess.Popen([*command, str(self.address)], env=variables, stderr=log)
        )
        self.callback(self.coordinator.kill)
        deadline = time.monotonic() + LIMIT_SECONDS
        while b"waiting at" not in (said := os.pread(log.fileno(), 1 << 16, 0)):
            assert self.coordinator.poll() is None and time.monotonic() < deadline, said
            time.sleep(0.05)

    def join_as_rank_0(self) -> _native.Monitor:
        met = rendezvous.meet(self.address, Worker(self.settings, "", lambda: self.facts))
        monitor = _native.Monitor.connect(met.connection.detach(), "", 0, self.size, 600.0)
        store = SharedStore(monitor, self.settings, FaultMonitor(monitor).first_fault)
        for method, key, value in store_steps(0, self.size):
            if method == "get":
                store.get(key, rank=value)
            elif method == "put":
                store.put(key, value)
            else:
                assert len(store.exchange_json(key, json.loads(value))) == self.size
        return monitor

    def serve(self, generators: Iterable[Work]) -> None:
        """Runs them all to their ends."""
        deadline, waiting = time.monotonic() + LIMIT_SECONDS, {}

        def advance(generator: Work, before: int | None = None) -> None:
            link = next(generator, None)
            file = link and link.fileno()
            if before not in (None, file):
                poll.unregister(before)
                del waiting[before]
            if file not in (None, before):
                poll.register(file, select.EPOLLIN)
                waiting[file] = generator

        with select.epoll() as poll:
            for generator in generators:
                advance(generator)
            while waiting:
                assert time.monotonic() < deadline, f"{len(waiting)} clients still wait"
                if time.monotonic() > self.next_beat:
                    self.next_beat = time.monotonic() + protocol.HEARTBEAT_SECONDS
                    for link in self.beating:
                        link.sendall(b"heartbeat\n")
                for file, _ in poll.poll(0.1, 256):
                    advance(waiting[file], file)

    def count(self, line: bytes) -> None:
        self.result.messages[self.phase] += 1
        self.result.bytes[self.phase] += len(line) + 1

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        def cpu_seconds() -> float:
            return sum(psutil.Process(self.coordinator.pid).cpu_times()[:2])

        self.phase, cpu, start = phase, cpu_seconds(), time.perf_counter()
        yield
        self.result.seconds[phase] = time.perf_counter() - start
        self.result.coordinator_seconds[phase] = cpu_seconds() - cpu
        self.phase = None


def measure(size: int) -> Result:
    with Crowd(size) as crowd:
        return crowd.run()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sizes", type=int, nargs=2, default=[410, 4096])
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    results = {size: [] for size in options.sizes}
    for _ in range(options.runs):
        for size in options.sizes:
            results[size].append(result := measure(size))
            times = ", ".join(f"{name} {result.seconds[name]:.3f} s" for name in PHASES)
            print(f"{size} clients: {times}", file=sys.stderr, flush=True)

    print("phase  clients  median s  coordinator's CPU s  messages a client  bytes a client")
    for phase in PHASES:
        medians = []
        for size, runs in results.items():
            medians.append(statistics.median(run.seconds[phase] for run in runs))
            cpu = statistics.median(run.coordinator_seconds[phase] for run in runs)
            messages, traffic = runs[0].messages[phase] / size, runs[0].bytes[phase] / size
            print(
                f"{phase:5}  {size:7}  {medians[-1]:8.3f}  {cpu:19.2f}  {messages:17.1f}  "
                f"{traffic:14.0f}"
            )
        print(f"{phase:5}    ratio  {medians[1] / medians[0]:8.1f}")
    small, large = (
        statistics.median(run.seconds["join"] + run.seconds["death"] for run in runs)
        for runs in results.values()
    )
    print(f"join and death together: {large / small:.1f} times the time")


if __name__ == "__main__":
    main()
