"""The store and the coordinator of large jobs: what they send, counted, and whom they blame."""

import collections
import concurrent.futures
import contextlib
import random
import resource
import socket
import threading

import pytest

import control_plane
from jaxcoll import _native
from jaxcoll._src.base.config import Settings
from jaxcoll._src.base.errors import JobError
from jaxcoll._src.compat import distributed
from jaxcoll._src.runtime.coordinator.coordinator import Coordinator
from jaxcoll._src.runtime.coordinator.handshake import Hello
from jaxcoll._src.runtime.coordinator.roster import Roster
from jaxcoll._src.runtime.faults.monitor import FaultMonitor
from jaxcoll._src.runtime.jax_store import JaxStore
from jaxcoll._src.runtime.network import protocol
from jaxcoll._src.runtime.store import SharedStore


def settings_of(rank, size, seconds):
    return Settings(rank=rank, size=size, start_timeout=seconds, secret="sesame")


@contextlib.contextmanager
def over_coordinator(size, seconds=60.0, is_stopped=False):
    """Real monitors of a real server, whose sockets hold little."""
    pairs = [socket.socketpair() for _ in range(size)]
    for end in (end for pair in pairs for end in pair):
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8192)
    ranks = [(theirs.detach(), False) for _, theirs in pairs]
    server = _native.FaultServer(ranks, ["h"] * size, 600.0, lambda verdict: None)
    serving = threading.Thread(target=int if is_stopped else server.run)
    serving.start()
    stores = []
    for rank, (ours, _) in enumerate(pairs):
        monitor = _native.Monitor.connect(ours.detach(), "node:1", rank, size, 600.0)
        own = settings_of(rank, size, seconds)
        stores.append(SharedStore(monitor, own, FaultMonitor(monitor).first_fault))
    try:
        yield stores
    finally:
        for store in stores:
            store._client.abort("the test is over.")
            store.close()
        server.stop()
        serving.join()


@pytest.fixture
def service(monkeypatch):
    """Stands for JAX's service, and counts the values that it hands out."""
    values, changed, counts = {}, threading.Condition(), collections.Counter()

    def put(key, value):
        with changed:
            assert values.setdefault(key, value) == value
            changed.notify_all()

    def get(key, seconds):
        with changed:
            counts["values"] += changed.wait_for(lambda: key in values, seconds)
            return values.get(key)

    def list_directory(directory):
        with changed:
            parts = ((key.rpartition("/"), value) for key, value in values.items())
            found = {name: value for (folder, _, name), value in parts if folder == directory}
            counts["values"] += len(found)
            return found

    for function in (put, get, list_directory):
        monkeypatch.setattr(distributed, function.__name__, function)
    monkeypatch.setattr(distributed, "coordinator_host", lambda: "node")
    return values, counts


def over_jax(size, seconds=60.0):
    stores = [JaxStore(settings_of(r, size, seconds), lambda step: None) for r in range(size)]
    for store in stores:  # As after agree_on_key, which has no time to spare if `seconds` is short.
        store._service.signing_key = bytes(32)
    return contextlib.nullcontext(stores)


@pytest.fixture(params=[over_coordinator, over_jax])
def open_stores(request, service):
    return request.param


def on_each(stores, work):
    with concurrent.futures.ThreadPoolExecutor(len(stores)) as threads:
        futures = [threads.submit(work, store) for store in stores]
    return [future.exception() or future.result() for future in futures]


def test_tables_of_any_bytes_and_any_length_arrive_whole(open_stores):
    dice = random.Random(0)
    with open_stores(5) as stores:
        keys = on_each(stores, lambda store: store.agree_on_key(Settings(secret="sesame")))
        assert len(set(keys)) == 1 and len(keys[0]) == 32
        for longest in (0, 3, 20_000, 300_000):
            values = [dice.randbytes(dice.randint(longest // 2, longest)) for _ in stores]
            found = on_each(stores, lambda s, values=values: s.exchange("x", values[s._rank]))
            assert found == [values] * 5


@pytest.mark.parametrize("absent", [{0}, {1, 3}, {0, 2}])
def test_those_that_never_come_are_named_by_all(open_stores, absent):
    with open_stores(4, 0.2) as stores:
        present = [store for store in stores if store._rank not in absent]
        for store in present:  # Early, so that a slow thread is not named too.
            store._client.offer("exchange/x/1", b"")
            store._client.absent("exchange/x/1", 60)
        for error in on_each(present, lambda store: store.exchange("x", b"")):
            assert "did not reach the start-up step 'x'" in str(error)
            assert str(error).endswith(f"[kind=timeout ranks={','.join(map(str, sorted(absent)))}]")


def test_a_stopped_coordinator_is_named_and_no_rank(monkeypatch):
    monkeypatch.setattr(protocol, "QUIET_SECONDS", 0.1)
    message = "the coordinator at node:1 stopped answering"
    with (
        over_coordinator(2, 0.1, is_stopped=True) as stores,
        pytest.raises(JobError, match=message),
    ):
        stores[1].get("key", rank=0)


def test_jaxs_service_hands_out_far_fewer_values_than_all_to_all(service):
    values, counts = service
    for size in (16, 128):
        values.clear(), counts.clear()
        with over_jax(size) as stores:
            assert on_each(stores, lambda store: store.exchange("x", b""))[0] == [b""] * size
        assert counts["values"] < 32 * size


def test_a_rank_sends_and_hears_no_more_messages_in_a_larger_job():
    small, large = (control_plane.measure(size) for size in (64, 512))
    assert large.messages["join"] / 511 < 1.01 * small.messages["join"] / 63 < 55
    assert (small.messages["death"], large.messages["death"]) == (62, 510)
    assert (small.messages["warn"], large.messages["warn"]) == (2 * 62, 2 * 510)
    # Each rank must learn every host's names and every rank's three ports.
    assert (large.bytes["join"] / 511 - small.bytes["join"] / 63) / (512 - 64) < 25


def test_a_coordinator_that_may_open_too_few_files_says_so(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (4096, 4096))
    with pytest.raises(JobError, match=r"of 4096 ranks needs 12352 more open files.*ulimit"):
        Coordinator(None, 4096, Settings())


def test_the_hosts_with_the_fewest_workers_are_shown_of_many():
    roster = Roster(8 * 500)
    for index in range(1, 8 * 500):
        host = f"h{(index // 8 + 77) % 500}"
        roster.admit(Hello(None, None, host, host, "", "", 1.0))
    assert "7 from h77" in roster.absence() and len(roster.absence()) < 400
