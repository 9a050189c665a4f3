"""Jobs whose ranks are forks of a process that has imported JAX, which is most of a rank's cost.

A rank is still a real process, which ends through the interpreter's whole exit. Of JAX's variables,
it reads only JAX_PLATFORMS and JAX_NUM_CPU_DEVICES anew.
"""

import atexit
import contextlib
import ctypes
import functools
import gc
import json
import os
import pathlib
import re
import runpy
import signal
import subprocess
import sys
import threading
import time

import engines
import jobs

_requesting = threading.Lock()  # Some tests start jobs from several threads.


class Job(jobs.Job):
    """Its script has a list `last_words`, which is printed after all other exit handlers."""

    def start(self, rank, env=None, *, host=None):
        """With a rank of None, the process has no JAXCOLL_RANK."""
        host = host or (self._hosts and self._hosts[rank])
        variables = self._variables(rank, env)
        stem = self.directory / str(len(self.processes))
        request = {
            "argv": self._command[1:],
            "env": jobs.environment(variables, devices=self._devices),
            "stem": str(stem),
            "holder": host and host.holder,
            "engine": self._engine,
        }
        for stream in ("stdout", "stderr"):
            stem.with_suffix(f".{stream}").touch()
        with _requesting:
            print(json.dumps(request), file=_parent().stdin, flush=True)
        process = _Fork(stem)
        self.callback(process.wait, 60)
        self.callback(process.kill)
        self.processes.append(process)
        return process


def run_job(script, processes, *, timeout=120, **options):
    with Job(script, processes, **options) as job:
        for rank in range(processes):
            job.start(rank)
        return job.wait(timeout)


def printed(ranks):
    """What each has printed, without Gloo's start-up message."""
    return [re.sub(r"\[Gloo\].*\n", "", rank.stdout) for rank in ranks]


class _Fork:
    """As much of Popen as the tests use."""

    def __init__(self, stem):
        self._stem = stem
        self.pid = jobs.wait_until(lambda: self._number(".pid"), "a rank to be forked")

    def poll(self):
        return self._number(".status")

    def wait(self, timeout):
        deadline = time.monotonic() + timeout
        while (status := self.poll()) is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(str(self._stem), timeout)
            time.sleep(0.02)
        return status

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _number(self, suffix):
        path = self._stem.with_suffix(suffix)
        return int(text) if path.exists() and (text := path.read_text()) else None


@functools.cache
def _parent():
    # It ends with its input, and so however this process ends.
    command = [sys.executable, __file__]
    # In our process group, a stopped rank would get SIGHUP if our shell ended.
    options = {"stdin": subprocess.PIPE, "text": True, "start_new_session": True}
    parent = subprocess.Popen(command, env=jobs.environment(), cwd="/", **options)
    atexit.register(parent.communicate, timeout=60)
    return parent


def _serve():
    """Returns only in a new rank, with its request."""
    for line in sys.stdin:
        if os.fork() == 0:  # A parent for this rank alone, which reports how it ends.
            request = json.loads(line)
            if (pid := os.fork()) == 0:
                return request
            with contextlib.suppress(OSError):
                pathlib.Path(f"{request['stem']}.pid").write_text(str(pid))
                status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                pathlib.Path(f"{request['stem']}.status").write_text(str(status))
            os._exit(0)
        os.waitpid(-1, os.WNOHANG)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    os._exit(0)


def _become(argv, env, stem, holder, engine):
    for namespace in ("net", "uts", "mnt") if holder else ():
        with open(f"/proc/{holder}/ns/{namespace}") as file:
            assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0
    os.chdir(os.path.dirname(stem))
    for number, path in enumerate([os.devnull, f"{stem}.stdout", f"{stem}.stderr"]):
        with open(path, "ab" if number else "rb") as file:
            os.dup2(file.fileno(), number)
    os.environ.clear()
    os.environ.update(env)
    jax.config.update("jax_platforms", env["JAX_PLATFORMS"])
    jax.config.update("jax_num_cpu_devices", int(env["JAX_NUM_CPU_DEVICES"]))
    sys.argv = argv
    if engine == "nccl":
        sys.path.append(os.path.dirname(engines.ON_DOUBLES))
        import on_doubles  # noqa: F401


if __name__ == "__main__":
    last_words = []
    atexit.register(lambda: [print(words) for words in last_words])  # The first runs last.
    import jax

    import jaxcoll  # noqa: F401

    gc.freeze()  # Or each rank's exit would copy every page.
    _become(**_serve())
    runpy.run_path(sys.argv[0], {"last_words": last_words}, "__main__")
