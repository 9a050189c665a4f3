"""The rendezvous through a real ZooKeeper."""

import concurrent.futures
import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile

import psutil
import pytest

import forks
import needs
from jaxcoll._src.base.config import Address, Settings, ZooKeeperPath
from jaxcoll._src.base.errors import JobError, UsageError
from jaxcoll._src.runtime.network import protocol
from jaxcoll._src.runtime.rendezvous import namesakes
from jaxcoll._src.runtime.rendezvous.client import Worker
from jaxcoll._src.runtime.rendezvous.zookeeper import sign
from jobs import wait_until
from logged_jobs import LoggedJob
from processes import assert_none_left, coordinator_in, running_in
from workers import Workers, ranks_of

JAR = "/usr/share/java/zookeeper.jar"

SUM = """
    import jaxcoll, numpy as np
    from jaxcoll._src.runtime import world
    jaxcoll.init()
    total = jaxcoll.allreduce(np.array(jaxcoll.rank() + 1))
    print(jaxcoll.rank(), total, world.job().interface)
"""


@contextlib.contextmanager
def server(address, prefix=()):
    present = os.path.exists(JAR) and shutil.which("java")
    needs.require(None if present else "Debian's zookeeper is not installed")
    with tempfile.TemporaryDirectory() as directory:
        with open(f"{directory}/zoo.cfg", "w") as file:
            file.write(
                f"dataDir={directory}\nclientPortAddress={address.host}\nclientPort={address.port}\n"
                "maxSessionTimeout=6000\nminSessionTimeout=6000\ntickTime=200\nforceSync=no\n"
                "maxClientCnxns=0\nadmin.enableServer=false\npreAllocSize=64\n"
            )
        options = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData", "-Xmx128m"]
        options += ["-Dznode.container.checkIntervalMs=200", "-Dzookeeper.jmx.log4j.disable=true"]
        # It then finds its own name at once, and asks no name server.
        with open(f"{directory}/hosts", "w") as hosts:
            hosts.write(f"127.0.0.1 localhost {socket.gethostname()}\n")
        options += [f"-Djdk.net.hosts.file={hosts.name}"]
        main = "org.apache.zookeeper.server.ZooKeeperServerMain"
        command = [*prefix, "java", *options, "-cp", JAR, main, file.name]
        with subprocess.Popen(command, cwd=directory) as process:
            try:
                yield
            finally:
                process.kill()


@pytest.fixture(scope="module")
def zookeeper():
    """A client of the server that the tests share. `address` is the server's."""
    from kazoo.client import KazooClient

    with Workers() as reserved, server(reserved.address):
        client = KazooClient(str(reserved.address))
        client.address = reserved.address
        client.start(timeout=90)
        yield client
        client.stop()
        client.close()


@pytest.fixture
def workers(zookeeper, tmp_path):
    """Their path does not exist, and nothing may be left of it."""
    with contextlib.chdir(tmp_path), Workers() as workers:
        workers.dead_port = workers.address
        workers.address = ZooKeeperPath((zookeeper.address,), "/jobs/test")
        yield workers
    assert_none_left(tmp_path)
    wait_until(lambda: zookeeper.get_children("/") == ["zookeeper"], "the job's nodes to go")


def await_node(zookeeper):
    from kazoo.exceptions import NoNodeError

    def find():
        with contextlib.suppress(NoNodeError):
            return zookeeper.get_children("/jobs/test")

    (name,) = wait_until(find, "the job's node")
    return f"/jobs/test/{name}"


def test_ranks_are_assigned_and_a_second_job_on_the_path_is_its_own(zookeeper, workers):
    workers.address = workers.address._replace(servers=(workers.dead_port, zookeeper.address))
    first = [workers.start(None, 4, host_id=host) for host in "abab"]
    ranks = ranks_of(first)
    assert (sorted(ranks[::2]), sorted(ranks[1::2])) == ([0, 1], [2, 3])
    second = [workers.start(rank, 2) for rank in (1, 0)]
    assert ranks_of(second) == [1, 0]
    assert first[0].result().service != second[0].result().service


def test_jobs_that_start_together_are_told_apart_by_their_secrets(workers):
    futures = [workers.start(None, 2, secret=secret) for secret in "xyxy"]
    assert sorted(ranks_of(futures[::2])) == sorted(ranks_of(futures[1::2])) == [0, 1]


@pytest.mark.parametrize("told_by", ["ARGUMENTS", "CODE", "JAXCOLL_JOB"])
def test_two_jobs_of_one_user_on_one_path_do_not_mix(zookeeper, workers, told_by):
    script = """
    import os, sys, jaxcoll
    sys.argv += os.environ.get("ARGUMENTS", "").split()
    if "CODE" in os.environ:
        sys.argv, sys.orig_argv = ["-c"], ["python", "-c", os.environ["CODE"]]
    jaxcoll.init()
    print(jaxcoll.allgather_object(os.environ["WHICH"]))
    """
    env = {"JAXCOLL_COORDINATOR": workers.address, "JAXCOLL_INTERFACE": "lo"}
    with forks.Job(script, 2, env=env) as job:
        for index, which in enumerate("xyyx"):
            job.start(None, {told_by: which, "WHICH": which})
            if index == 0:
                await_node(zookeeper)
        lines = forks.printed(job.wait().assert_ok())
        assert_none_left(job.directory)
    assert lines == [f"{[which] * 2}\n" for which in "xyyx"]


@pytest.mark.parametrize("elastic", [0, 1])
def test_runs_of_a_sweep_that_have_no_name_are_refused_and_not_mixed(workers, elastic):
    script = """
    import os, jaxcoll
    jaxcoll.init()
    print(jaxcoll.allgather_object(os.environ["RATE"]))
    """
    env = {"JAXCOLL_COORDINATOR": workers.address, "JAXCOLL_INTERFACE": "lo"}
    with forks.Job(script, 2, env=env | {"JAXCOLL_ELASTIC": elastic}) as job:
        job.start(None, {"RATE": "slow"})
        wait_until(lambda: coordinator_in(job.directory), "the first worker")
        job.start(None, {"RATE": "fast"})
        wait_until(lambda: any(each.poll() for each in job.processes), "a refusal")
        if elastic:  # The job that came first goes on.
            refused = job.results()[0].returncode
            job.start(None, {"RATE": "fast" if refused else "slow", "UNREAD": "x"})
        results = job.wait()
        assert_none_left(job.directory)
    errors = [each.stderr for each in results if each.returncode]
    assert len(errors) == 2 - elastic
    for error in errors:
        assert "differ in the program's variables" in error and "no JAXCOLL_JOB" in error, error
        assert "RATE#" in error and "slow" not in error
    assert set(forks.printed(results)) <= {"", "['slow', 'slow']\n", "['fast', 'fast']\n"}


def test_secret_files_that_differ_are_named_before_the_start_timeout(workers, tmp_path):
    script = """
    import jaxcoll
    from jaxcoll._src.runtime.rendezvous import namesakes
    namesakes._STALE_SECONDS = 1.0
    jaxcoll.init()
    """
    file = tmp_path / "secret"
    env = {"JAXCOLL_COORDINATOR": workers.address, "JAXCOLL_INTERFACE": "lo"}
    with forks.Job(script, 2, env=env | {"JAXCOLL_SECRET_FILE": file}) as job:
        job.start(None)
        wait_until(lambda: coordinator_in(job.directory), "the first leader")
        file.unlink()  # So the second worker makes another, as on a host with its own home.
        job.start(None)
        errors = [rank.stderr for rank in job.wait()]
        assert_none_left(job.directory)
    for error in errors:
        assert "differ in their secret" in error and f":{file} {file}`" in error, errors


def test_neither_another_job_nor_a_node_that_goes_counts_as_another_secret(monkeypatch):
    class Session:
        def list_once(self, path):
            return list(nodes)

        def read_once(self, node):
            return nodes[node]

    def node_of(job="ours", **settings):
        mark = namesakes.mark(Worker(Settings(**settings), job, dict))
        return protocol.encode(mark=mark) + b" signature"

    monkeypatch.setattr(namesakes, "_LOOK_SECONDS", 0.0)
    monkeypatch.setattr(namesakes, "_STALE_SECONDS", 0.0)
    others = [node_of(), node_of("theirs"), node_of(secret="x"), node_of(secret_file="/x")]
    others += [node_of(size=3), b"\xff", None]
    nodes = {f"/jobs/jaxcoll-{index}": data for index, data in enumerate(others)}
    watch = namesakes.Watch(Session(), "/jobs/jaxcoll-0", Worker(Settings(), "ours", dict))
    for data in [None, node_of(), None, None, node_of()]:
        nodes["/jobs/jaxcoll-twin"] = data
        watch.check()
    with pytest.raises(JobError, match="differ in their secret"):
        watch.check()


def test_a_killed_job_leaves_no_node_and_does_not_mix_in(zookeeper, workers):
    env = {"JAXCOLL_COORDINATOR": workers.address, "JAXCOLL_INTERFACE": "lo"}
    with forks.Job(SUM, 2, env=env) as job:
        job.start(None)
        await_node(zookeeper)
        job.processes[0].kill()
        job.wait()
        assert_none_left(job.directory)
    assert sorted(ranks_of([workers.start(None, 2), workers.start(None, 2)])) == [0, 1]
    with forks.Job(SUM, 2, env=env) as job:  # This time, nobody comes to tidy up.
        job.start(None)
        await_node(zookeeper)


def test_a_stale_node_leads_nobody_into_the_job_that_now_has_its_port(zookeeper, workers):
    leader = workers.start(None, 2)
    node = await_node(zookeeper)
    endpoint = zookeeper.get(node)[0]
    body, _, signature = endpoint.rpartition(b" ")
    stale = protocol.encode(**{**protocol.decode(body), "token": "of a crashed job"})
    ours = Worker(Settings(), "", dict)
    for data, message in [
        (sign(stale, ours), "serves another job"),
        (sign(b"\xff", ours), "did not write that node"),
        (stale + b" " + signature, "no process with this secret wrote"),
        (body, "no process with this secret wrote"),
    ]:
        zookeeper.set(node, data)
        with pytest.raises(JobError, match=f"{node} names .*{message}"):
            workers.meet(None, 2, start_timeout=0.1)
    zookeeper.set(node, endpoint)
    assert sorted(ranks_of([leader, workers.start(None, 2)])) == [0, 1]


@pytest.mark.parametrize("rival", [False, True])
def test_a_job_starts_though_its_leaders_session_expires(zookeeper, workers, rival):
    """The leader and a follower wait, and the third worker comes after the node has gone."""
    env = {"JAXCOLL_COORDINATOR": workers.address, "JAXCOLL_INTERFACE": "lo"}
    with forks.Job(SUM, 3, env=env | {"JAXCOLL_START_TIMEOUT": 60}) as job:
        leader = job.start(None)
        node = await_node(zookeeper)
        job.start(None)
        port = protocol.decode(zookeeper.get(node)[0].rpartition(b" ")[0])["port"]

        def follower_is_connected():
            with contextlib.suppress(psutil.NoSuchProcess):  # It forks as it starts.
                coordinator = coordinator_in(job.directory)
                sockets = coordinator.net_connections() if coordinator else []
                return any(each.raddr and each.laddr.port == port for each in sockets)

        wait_until(follower_is_connected, "the follower")
        leader.send_signal(signal.SIGSTOP)
        wait_until(lambda: not zookeeper.exists(node), "the session to expire")
        if rival:
            job.start(None)
            await_node(zookeeper)
        leader.send_signal(signal.SIGCONT)
        if not rival:
            await_node(zookeeper)
            job.start(None)
        lines = forks.printed(job.wait().assert_ok())
        assert_none_left(job.directory)
    assert sorted(lines) == [f"{rank} 6 lo\n" for rank in range(3)]


def test_two_workers_with_one_rank_and_one_that_never_comes(workers):
    twins = [workers.start(1, 3) for _ in range(2)]
    with pytest.raises(JobError, match="already has a rank 1"):
        next(concurrent.futures.as_completed(twins, 60)).result()
    with pytest.raises(JobError, match="rank 2 did not join"):
        workers.meet(0, 3, start_timeout=0.1)
    assert all(twin.exception(60) for twin in twins)


def test_a_path_that_exists_stays_and_a_forbidden_one_is_named(zookeeper, workers):
    from kazoo.security import make_acl

    zookeeper.ensure_path("/jobs/test")
    ranks_of([workers.start(None, 2), workers.start(None, 2)])
    assert zookeeper.get_children("/jobs/test") == []
    zookeeper.set_acls("/jobs/test", [make_acl("world", "anyone", read=True)])
    with pytest.raises(JobError, match=r"refused the use of /jobs/test \(NoAuthError\)"):
        workers.meet(None, 2)
    zookeeper.delete("/jobs", recursive=True)


def test_a_zookeeper_that_is_down():
    with Workers() as workers:
        message = f"could not reach ZooKeeper at {workers.address} .*refused"
        workers.address = ZooKeeperPath((workers.address,), "/job")
        with pytest.raises(JobError, match=message):
            workers.meet(None, 2, start_timeout=0.1)


def test_without_kazoo_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "kazoo", None)
    monkeypatch.delitem(
        sys.modules, "jaxcoll._src.runtime.rendezvous.zookeeper_session", raising=False
    )
    with Workers() as workers, pytest.raises(UsageError, match=r"jaxcoll\[zookeeper\]"):
        workers.address = ZooKeeperPath((workers.address,), "/job")
        workers.meet(None, 2)


def test_a_job_on_two_hosts_that_starts_before_its_zookeeper():
    env = {"JAXCOLL_COORDINATOR": "zk://node0:2181/jobs/run", "JAXCOLL_ENGINE": "xla"}
    with needs.make_cluster([2]) as cluster, forks.Job(SUM, 3, env=env) as job:
        near, far = cluster.hosts
        for host in (far, near, far):
            job.start(None, host=host)
        with server(Address("0.0.0.0", 2181), near.command(cwd="/")):
            lines = forks.printed(job.wait().assert_ok())
        assert_none_left(job.directory)
    assert lines[1] == "0 6 eth0\n"
    assert sorted(lines[::2]) == ["1 6 eth0\n", "2 6 eth0\n"]


def test_an_elastic_job_outlives_its_coordinator(workers):
    with LoggedJob(2, env={"JAXCOLL_COORDINATOR": workers.address, "JAXCOLL_JOB": "run7"}) as job:
        job.await_members([job.add({"JAXCOLL_SIZE": 2}) for _ in range(2)])
        job.await_members([0, 1, job.add()])
        (old := coordinator_in(job.directory)).suspend()
        job.signal(0, signal.SIGKILL)
        try:
            job.await_members([1, 2])
        finally:
            old.resume()
        wait_until(lambda: old not in running_in(job.directory), "the old coordinator to give way")
        job.await_members([1, 2, job.add()])
        job.finish([1, 2, 3])
        assert "The job has a new coordinator." in job.results()[1].stderr + job.results()[2].stderr
        assert_none_left(job.directory)
