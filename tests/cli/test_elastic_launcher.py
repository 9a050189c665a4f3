"""`jaxcoll run --elastic`, with workers that do as a test says. Real ones are in tests/elastic."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from jobs import TESTS, environment, wait_until
from processes import assert_none_left
from ssh_cluster import SshCluster

WORKER = """
import json, os, pathlib, socket, sys, time
place = {**os.environ, "pid": os.getpid(), "host": socket.gethostname()}
pathlib.Path(f"{os.getpid()}.new").write_text(json.dumps(place))
os.rename(f"{os.getpid()}.new", f"{time.monotonic_ns():020}.up")
orders, sender = pathlib.Path(f"{os.getpid()}.do"), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
while True:
    time.sleep(0.02)
    if not orders.exists():
        continue
    for order in orders.read_text().split():
        if order.isdigit():
            print("last words of", place["JAXCOLL_WORKER"])
            sys.exit(int(order))
        if order == "coordinate":  # In a process that outlives this one.
            host, port = place["JAXCOLL_COORDINATOR"].split(":")
            listener = socket.create_server((host, int(port)))
            os.fork() or time.sleep(200)
            listener.close()
            continue
        text = " [kind=died]" if order == "fault" else f"{order} {place['JAXCOLL_WORKER']}"
        sender.sendto(text.encode(), "\\0" + place["JAXCOLL_LAUNCHER"])
    orders.unlink()
"""


class Launch:
    def __init__(self, launcher, directory):
        self.launcher, self.directory = launcher, directory

    def workers(self, count):
        """The variables of each, in the order of their starts."""

        def started():
            assert self.launcher.poll() is None, self.launcher.stderr.read()
            paths = sorted(self.directory.glob("*.up"))
            return len(paths) >= count and [json.loads(path.read_text()) for path in paths]

        return wait_until(started, f"{count} workers")

    def founders(self, count):
        return sorted(self.workers(count), key=lambda worker: worker["JAXCOLL_WORKER"])

    def begin(self, count):
        founders = self.founders(count)
        self.order(founders[0], "coordinate")
        for worker in founders:
            self.order(worker, "member")
        return founders

    def order(self, worker, text):
        draft, path = (self.directory / f"{worker['pid']}.{end}" for end in ("draft", "do"))
        draft.write_text(text)
        draft.rename(path)
        if not text[-1].isdigit():
            wait_until(lambda: not path.exists(), "the worker to obey")

    def result(self):
        stderr = self.launcher.communicate(timeout=60)[1]
        return self.launcher.returncode, stderr


@pytest.fixture
def launch(tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    with contextlib.ExitStack() as launchers:

        def start(options, site=None, env=None):
            arguments = ["run", "--elastic", *options.split(), "worker.py"]
            if site:
                launcher = site.start(*arguments, cwd=tmp_path, text=True)
            else:
                launcher = subprocess.Popen(
                    [sys.executable, TESTS / "support/without_jax.py", *arguments],
                    env=environment(env),
                    cwd=tmp_path,
                    text=True,
                    **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
                )
            launchers.enter_context(launcher)
            launchers.callback(launcher.kill)
            return Launch(launcher, tmp_path)

        yield start
    assert_none_left(tmp_path)


def test_only_failed_workers_are_replaced_and_only_up_to_the_limit(launch):
    job = launch("-np 3 --min-np 2 --max-restarts 2", env={"JAXCOLL_RANK": 7})
    first, second, third = job.begin(3)
    assert (second["JAXCOLL_RANK"], second["JAXCOLL_MIN_SIZE"]) == ("1", "2")
    os.kill(first["pid"], signal.SIGKILL)
    replacement = job.workers(4)[-1]
    assert (replacement["JAXCOLL_WORKER"], replacement["JAXCOLL_ELASTIC"]) == ("0", "1")
    assert not {"JAXCOLL_RANK", "JAXCOLL_SIZE"} & replacement.keys()
    job.order(second, "3")
    job.workers(5)  # This one is still starting at the end.
    job.order(replacement, "4")
    told = [job.launcher.stderr.readline() for _ in range(5)]
    job.order(third, "finished 0")
    assert job.result() == (
        0,
        "jaxcoll: the job finished. Workers that failed: 3. Replacements: 2.\n",
    )
    assert told[0] == "jaxcoll: to add a worker, run this on localhost:\n"
    assert f"JAXCOLL_ELASTIC=1 JAXCOLL_COORDINATOR={first['JAXCOLL_COORDINATOR']} " in told[1]
    assert told[2:] == [
        "jaxcoll: worker 0 was killed by SIGKILL. Starting a replacement (1 of 2).\n",
        "jaxcoll: worker 1 exited with status 3. Starting a replacement (2 of 2).\n",
        "jaxcoll: worker 0 exited with status 4. It is not replaced, with --max-restarts 2.\n",
    ]
    with open(os.path.expanduser("~/.jaxcoll_secret")) as file:
        assert file.read().strip() == first["JAXCOLL_SECRET"] not in "".join(told)


def test_a_failure_after_the_last_step_fails_the_job(launch):
    job = launch("-np 2 --max-restarts 2")
    first, second = job.begin(2)
    job.order(first, "finished 5")
    job.order(second, "finished 0")
    status, stderr = job.result()
    assert status == 5 and "replacement" not in stderr
    assert "| last words of 0\njaxcoll: worker 0 exited with status 5, after the job's" in stderr


def test_nobody_is_replaced_once_the_whole_job_has_failed(launch):
    job = launch("-np 2 --max-restarts 2")
    for worker in job.begin(2):
        job.order(worker, "fault 6")
    status, stderr = job.result()
    assert status == 6 and "replacement" not in stderr and "the job could not go on" in stderr


def test_worker_0_is_rank_0_again_until_there_is_a_coordinator(launch):
    job = launch("-np 2 --max-restarts 1")
    job.order(job.founders(2)[0], "7")
    replacement = job.workers(3)[-1]
    assert (replacement["JAXCOLL_RANK"], replacement["JAXCOLL_SIZE"]) == ("0", "2")
    job.order(replacement, "8")
    status, stderr = job.result()
    assert status == 8 and "worker 0 exited with status 8, and the job has no coordinator" in stderr


def test_all_start_again_if_worker_0_takes_the_first_state_with_it(launch):
    job = launch("-np 2 --max-restarts 1")
    first, second = job.founders(2)
    job.order(first, "coordinate 9")
    job.workers(3)  # Its replacement comes in vain, and so does not count.
    job.order(second, "fault 1")
    first, second = sorted(job.workers(5)[3:], key=lambda worker: worker["JAXCOLL_RANK"])
    job.order(first, "coordinate member")
    job.order(second, "member 3")
    told = iter(job.launcher.stderr.readline, "")
    assert "jaxcoll: restarting the job (1 of 1).\n" in told
    assert any("worker 1 exited with status 3. It is not replaced" in line for line in told)
    job.order(first, "finished 0")
    assert job.result()[0] == 0


def test_a_signal_stops_the_job_and_replaces_nobody(launch):
    job = launch("-np 2 --max-restarts 2", env={"JAXCOLL_SECRET": "a-private-word"})
    job.begin(2)
    job.launcher.terminate()
    status, stderr = job.result()
    assert status == 143 and "replacement" not in stderr
    assert "same JAXCOLL_SECRET" in stderr and "a-private-word" not in stderr


def test_a_lost_hosts_worker_moves_to_a_spare_host_or_else_logs_in_again(launch):
    def cut(host):
        children = psutil.Process(job.launcher.pid).children()
        (ssh,) = (c for c in children if c.status() != psutil.STATUS_ZOMBIE and host in c.cmdline())
        ssh.kill()

    with SshCluster(3) as site:
        job = launch("-np 2 -H node0,node1,node2 --max-restarts 2", site)
        first, second = job.begin(2)
        assert second["host"] == "node1"
        cut("node1")
        assert job.workers(3)[-1]["host"] == "node2"
        cut("node2")
        assert job.workers(4)[-1]["host"] == "node2"
        job.order(first, "finished 0")
        status, stderr = job.result()
    assert status == 0 and "run this on any host" in stderr and "scp -p node0:" in stderr
    assert "worker 1 was lost with node1: the connection ended" in stderr
