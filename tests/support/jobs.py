"""Runs jobs of real processes on loopback, and always reaps them."""

import contextlib
import dataclasses
import os
import pathlib
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time

import engines

TESTS = pathlib.Path(__file__).resolve().parents[1]
OVERRIDES = {}  # Variables that every child of the current test gets: see conftest.py.


@dataclasses.dataclass(frozen=True)
class RankResult:
    returncode: int
    stdout: str
    stderr: str


class JobResult(list[RankResult]):
    """One result for each process, in the order in which they were started."""

    @property
    def returncodes(self):
        return [rank.returncode for rank in self]

    def assert_ok(self):
        assert not any(self.returncodes), str(self)
        return self

    def __repr__(self):
        return "".join(
            f"\n--- process {index}: status {rank.returncode}\n{rank.stdout}{rank.stderr}"
            for index, rank in enumerate(self)
        )


def environment(extra=None, *, devices=1):
    """The environment of a child that imports the jaxcoll under test. None unsets a variable."""
    import jaxcoll

    paths = [
        pathlib.Path(jaxcoll.__file__).parents[1],
        TESTS / "support",
        os.environ.get("PYTHONPATH"),
    ]
    variables = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": devices,
        **OVERRIDES,
        **(extra or {}),
    }
    return {name: str(value) for name, value in variables.items() if value is not None}


def wait_until(condition, what, timeout=60):
    deadline = time.monotonic() + timeout
    while not (outcome := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.02)
    return outcome


class Job(contextlib.ExitStack):
    """A job whose ranks a test starts, watches and signals one by one.

    `script` is a path, or Python source in a string. Ranks run in `directory`, which is temporary.
    With `hosts`, one cluster.Host for each rank, they run there in place of loopback. `engine` is
    one of engines.ALL.
    """

    def __init__(self, script, size, *, devices=1, env=None, args=(), hosts=None, engine="shm"):
        super().__init__()
        self.directory = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        if isinstance(script, str) and not script.endswith(".py"):
            source, script = textwrap.dedent(script), self.directory / "script.py"
            script.write_text(source)
        # Bound but not listening, the port is kept from everyone but the job's coordinator.
        reservation = self.enter_context(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        self.port = reservation.getsockname()[1]
        self.processes = []
        self._command = [sys.executable, os.path.abspath(script), *map(str, args)]
        self._devices = devices
        self._engine = engine
        self._hosts = hosts
        self._env = {
            "JAXCOLL_COORDINATOR": f"{hosts[0].address if hosts else '127.0.0.1'}:{self.port}",
            "JAXCOLL_SIZE": size,
            **(engines.doubles(size * devices) if engine == "nccl" else {}),
            **(env or {}),
        }

        if "PYTEST_CURRENT_TEST" not in os.environ:  # Only pytest keeps us out of the real home.
            self._env.setdefault("JAXCOLL_SECRET_FILE", self.directory / "secret")

    def start(self, rank, env=None):
        variables = self._variables(rank, env)
        command = self._command
        if self._engine == "nccl":
            command = [command[0], engines.ON_DOUBLES, *command[1:]]
        if self._hosts:
            command = self._hosts[rank].command(*command, cwd=self.directory)
            variables.setdefault("JAXCOLL_RACK", self._hosts[rank].rack)
        stem = self.directory / str(len(self.processes))
        with open(f"{stem}.stdout", "wb") as stdout, open(f"{stem}.stderr", "wb") as stderr:
            process = subprocess.Popen(
                command,
                env=environment(variables, devices=self._devices),
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
            )
        self.callback(process.wait)
        self.callback(process.kill)
        self.processes.append(process)
        return process

    def _variables(self, rank, env):
        host = {"JAXCOLL_HOST_ID": f"host-{rank}"} if self._engine == "net" else {}
        return {"JAXCOLL_RANK": rank, **host, **self._env, **(env or {})}

    def results(self):
        """What each process has written so far. The status of a running one is None."""

        def read(index, stream):
            return (self.directory / f"{index}.{stream}").read_text(errors="replace")

        return JobResult(
            RankResult(process.poll(), read(index, "stdout"), read(index, "stderr"))
            for index, process in enumerate(self.processes)
        )

    def wait_for_output(self, index, text, timeout=60):
        """Until the end of that line, since `print` writes each argument by itself."""

        def printed():
            result = self.results()[index]
            is_there = text in result.stdout[: result.stdout.rfind("\n") + 1]
            assert is_there or result.returncode is None, str(self.results())
            return is_there

        wait_until(printed, f"process {index} to print {text!r}", timeout)

    def wait(self, timeout=120):
        deadline = time.monotonic() + timeout
        try:
            for process in self.processes:
                process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            self._abort_with_stacks()
            raise AssertionError(f"the job ran past {timeout} s:{self.results()}") from None
        return self.results()

    def _abort_with_stacks(self):
        for process in self.processes:
            process.send_signal(signal.SIGABRT)
        for process in self.processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(2)


def run_job(script, processes, *, timeout=120, **options):
    """Runs `script`, a path or Python source, on every rank. The `options` are Job's."""
    with Job(script, processes, **options) as job:
        for rank in range(processes):
            job.start(rank)
        return job.wait(timeout)
