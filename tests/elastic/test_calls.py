"""Calls and states follow the members of real jobs."""

import os
import pathlib
import re
import shlex
import signal
import subprocess
import sys

import forks
import pages
from jobs import TESTS, environment, wait_until
from processes import assert_none_left

WORKER = pathlib.Path(__file__).with_name("calls_worker.py")
NEWCOMER = {"JAXCOLL_SIZE": None}


def test_compiled_calls_error_feedback_and_local_steps_follow_the_members():
    variables = {"JAXCOLL_ELASTIC": 1, "JAXCOLL_HEARTBEAT_TIMEOUT": 60}
    with forks.Job(WORKER, 2, devices=2, env=variables) as job:
        first, _ = job.start(0), job.start(1)
        job.wait_for_output(1, "rank 1 of 2")
        job.start(None, NEWCOMER)
        job.wait_for_output(2, "rank 2 of 3")
        first.kill()
        job.wait_for_output(2, "rank 1 of 2")
        for flaw in ("shape", "damage"):
            job.start(None, NEWCOMER | {"FLAW": flaw}).wait(100)
        (job.directory / "stop").touch()
        results = job.wait()
    assert results.returncodes == [-signal.SIGKILL, 0, 0, 1, 1], results
    for survivor in results[1:3]:
        assert "remat" not in survivor.stderr
        assert survivor.stdout.endswith("'sums': 1, 'on_devices': 1}\n"), results
    assert "{'local_step': 1, 'warmed up': 1," in results[2].stdout, results
    assert "{'local_step': 1, 'sums'" in results[1].stdout, results
    assert "state['large'][1]: float32[500004] here, float32[500003] in the" in results[3].stderr
    assert "arrived damaged" in results[4].stderr and not results[3].stdout + results[4].stdout


RESUMED = """
    import os, signal, jax, numpy as np, jaxcoll
    import local_steps_model as model

    jaxcoll.init()
    rank, optimizer = jaxcoll.rank(), model.optimizer(every=2, compression="int4")
    train, target = jax.jit(model.step, static_argnums=0), model.draw(rank + 1)["matrix"]
    states = [(params := jax.device_put(model.draw(0)["matrix"]), optimizer.init(params))]
    for _ in range(7):
        states.append(train(optimizer, *states[-1], target))

    def step(state):
        if rank == 1 and state[1].steps == 6:
            os.kill(os.getpid(), signal.SIGTERM)
        return train(optimizer, *state, target)

    saved = jaxcoll.optax.gather_state(states[5][1])
    state = states[5][0], jaxcoll.optax.resize_state(saved)
    state = jaxcoll.elastic.run(step, state, until=lambda state: state[1].steps == 7)
    jax.tree.map(np.testing.assert_array_equal, state, states[7])
    print("equal")
    jaxcoll.elastic.run(lambda n: n + 1, 0, until=lambda n: n == 3)
"""


def test_local_steps_resume_bit_for_bit_and_sigterm_in_a_last_step_is_not_forgotten():
    ranks = forks.run_job(RESUMED, 2, env={"JAXCOLL_ELASTIC": 1, "JAXCOLL_HEARTBEAT_TIMEOUT": 60})
    assert ranks.returncodes == [0, 143] and forks.printed(ranks) == ["equal\n"] * 2, ranks


def test_the_example_goes_on_learning_when_a_worker_is_killed_and_one_is_added(tmp_path):
    """As docs/guides/elastic.md says to try it."""
    log = tmp_path / "log"
    example = [TESTS.parent / "examples/elastic.py", "--log-every", "20"]
    options = {"env": environment(), "cwd": tmp_path, "stderr": subprocess.STDOUT}

    def seen(pattern):
        assert launcher.poll() is None, log.read_text()
        return re.search(pattern, log.read_text(), re.DOTALL)

    def loss_with(*sizes):
        pattern = ".*?".join(rf"{size} workers, loss ([\d.]+)\n" for size in sizes)
        return float(wait_until(lambda: seen(pattern), f"steps with {sizes}", 100)[len(sizes)])

    command = [sys.executable, TESTS / "support/without_jax.py", "run", "-np", "2", "--elastic"]
    with log.open("w") as file:
        launcher = subprocess.Popen([*command, *example], stdout=file, **options)
    newcomer = None
    try:
        at_first = loss_with(2)
        os.kill(int(seen(r"\[0\] process (\d+)")[1]), signal.SIGKILL)
        alone = loss_with(2, 1, 1)
        typed = shlex.split(seen(r"to add a worker.*?\n(.*?)\n")[1])
        newcomer = subprocess.Popen(["env", *typed], stdout=subprocess.PIPE, **options)
        assert loss_with(2, 1, 2, 2) < alone < at_first
        steps = re.findall(r"step (\d+):", log.read_text())
        assert steps == sorted(set(steps), key=int)
        assert "worker 0 was killed by SIGKILL" in log.read_text()
        guide = [x.text for x in pages.read("docs/guides/elastic.md") if x.language == "console"]
        shown, printed = (
            re.sub(r"\d+|\(\S+\)", "N", text) for text in ("".join(guide), log.read_text())
        )
        lines = set(shown.splitlines()[1:])  # The first is the command.
        assert not pages.differences("\n".join([*lines, "..."]), printed)
    finally:
        for process in filter(None, [launcher, newcomer]):
            process.kill()
            process.communicate()
    assert_none_left(tmp_path)
