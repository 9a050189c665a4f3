"""What docs/reference/faults.md promises, with its code and its example."""

import re
import signal
import subprocess
import sys

import jax
import pytest

import forks
import jaxcoll
import needs
from jobs import TESTS, environment, wait_until
from processes import assert_none_left, running_in

EXAMPLE = TESTS.parent / "examples" / "resume.py"
SCHEDULE = ["checkpoints", "--steps", "40", "--save-every", "10"]

# Runs the example. In each attempt, rank 1 first does the next of the deeds in the file `deeds`.
SABOTEUR = f"""
import os, pathlib, runpy, signal, sys, jax, jaxcoll, numpy as np
from jobs import wait_until

def should_stop(real=jaxcoll.should_stop):
    step = sys._getframe(1).f_globals["step"]
    if jaxcoll.rank() == 1 and deeds and step == int(deeds[0].split()[0]):
        pathlib.Path("deeds").write_text("\\n".join(deeds[1:]))
        exec(deeds[0].split(maxsplit=1)[1])
    return real()

deeds = pathlib.Path("deeds").read_text().splitlines() if os.path.exists("deeds") else []
jaxcoll.should_stop = should_stop
end = runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
leaves = jax.tree.leaves((end["weights"], end["state"]))
print("bits", b"".join(np.asarray(x.addressable_data(0)).tobytes() for x in leaves).hex())
"""


def bits_at_the_end(directory):
    """Runs the example to its end, and gives each rank's output."""
    ranks = forks.run_job(SABOTEUR, 2, args=[directory / SCHEDULE[0], *SCHEDULE[1:]])
    return forks.printed(ranks.assert_ok())


@pytest.mark.timeout(400)
def test_training_that_is_killed_and_stopped_ends_with_the_same_bits(tmp_path):
    (tmp_path / "train.py").write_text(SABOTEUR)
    (tmp_path / "deeds").write_text(
        "21 os.kill(os.getpid(), signal.SIGKILL)\n"  # While step 20 is being saved.
        "24 signal.raise_signal(signal.SIGTERM)\n"
        "27 pathlib.Path('waiting').touch(); wait_until(jaxcoll._native.catch_sigterm, 'SIGTERM')\n"
    )
    command = [
        sys.executable,
        TESTS / "support/without_jax.py",
        "run",
        "-np",
        "2",
        "--max-restarts",
        "3",
    ]
    with (
        open(tmp_path / "log", "w") as log,
        subprocess.Popen(
            [*command, "train.py", *SCHEDULE],
            cwd=tmp_path,
            env=environment(),
            stdout=log,
            stderr=log,
        ) as launcher,
    ):
        try:
            waiting = tmp_path / "waiting"
            wait_until(lambda: waiting.exists() or launcher.poll() is not None, "step 27", 300)
            launcher.terminate()
            launcher.wait(60)
        finally:
            launcher.kill()
    output = (tmp_path / "log").read_text()
    assert launcher.returncode == 128 + signal.SIGTERM, output
    assert_none_left(tmp_path)
    assert "rank 1 failed first: it was killed by SIGKILL" in output
    assert output.count("restarting the job") == 2
    for rank in range(2):
        story = " ".join(re.findall(rf"\[{rank}\] (\w+ at step \d+)", output)).replace(
            " at step", ""
        )
        assert re.fullmatch("resumed [12]0 stopped 24 resumed 24 stopped 27", story), output

    resumed, straight = bits_at_the_end(tmp_path), bits_at_the_end(tmp_path / "undisturbed")
    assert resumed == [f"resumed at step 27\n{output}" for output in straight]
    assert "bits" in straight[0] and straight[0] != straight[1]  # The residuals differ.


LOOP = """
    import os, signal, threading, jax, jax.numpy as jnp, jaxcoll, numpy as np
    from jax.sharding import PartitionSpec as P
    from jobs import wait_until
    from pages import blocks_of
    from processes import status_of_terminated_child

    stopping_loop, keeping_loop = blocks_of("docs/reference/faults.md")
    jaxcoll.init()
    mesh, rank = jaxcoll.mesh(), jaxcoll.rank()
    step, steps, state = 0, 100, jaxcoll.replicate(np.zeros(4096, np.float32), mesh)

    @jax.jit(donate_argnums=0)
    @jax.shard_map(mesh=mesh, in_specs=P(), out_specs=P())
    def donating(x):
        return jaxcoll.allreduce(jax.lax.pcast(x + 1, "data", to="varying"), "data", op="max")

    def save(step, state):
        print("saved", step, np.unique(state))
"""


def test_all_ranks_stop_at_one_step_and_keep_their_own_handlers():
    script = f"""{LOOP}
    def own_handler(name):
        signal.signal(signal.SIGTERM, lambda *_: heard.append(name))

    def train_step(state, step):
        if step == 2 and rank == 2:
            own_handler("late")
        if step == 7 and rank == 2:
            signal.raise_signal(signal.SIGTERM)
        return donating(state)

    heard = []
    if rank == 1:
        own_handler("early")
    exec(stopping_loop)

    if rank == 0:
        assert status_of_terminated_child() == -signal.SIGTERM

    print("ready")
    wait_until(lambda: os.path.exists("signalled"), "SIGTERM to every process")
    thread = threading.Thread(target=lambda: print(jaxcoll.should_stop(), heard))
    thread.start()
    thread.join()
    jax._src.distributed.global_state.client.wait_at_barrier("the coordinator lives", 60_000)
    """
    with forks.Job(script, 3, devices=2) as job:
        for rank in range(3):
            job.start(rank)
        for rank in range(3):
            job.wait_for_output(rank, "ready")
        everyone = running_in(job.directory)  # As a scheduler would, with the coordinator.
        assert len(everyone) == 4
        for process in everyone:
            process.terminate()
        (job.directory / "signalled").touch()
        ranks = job.wait().assert_ok()
    heard = [[], ["early"], ["late", "late"]]
    assert forks.printed(ranks) == [f"saved 8 [8.]\nready\nTrue {each}\n" for each in heard]
    assert ranks[2].stderr.count("jaxcoll: rank 2 got SIGTERM") == 1


def test_should_stop_before_the_recorder_starts_and_right_after_a_new_handler(tmp_path):
    script = """
        import signal, jax, jaxcoll, numpy as np
        from processes import status_of_terminated_child

        assert not jaxcoll.should_stop()
        jax.pmap(lambda x: jaxcoll.allreduce(x, "data"), "data")(np.ones(2)).block_until_ready()
        assert not jaxcoll.should_stop()
        assert status_of_terminated_child() == -signal.SIGTERM

        signal.signal(signal.SIGTERM, lambda *_: print("mine"))
        assert not jaxcoll.should_stop()
        signal.raise_signal(signal.SIGTERM)
        assert jaxcoll.should_stop()
    """
    (rank,) = forks.run_job(script, 1, devices=2, env={"TMPDIR": tmp_path}).assert_ok()
    assert rank.stdout == "mine\n"
    assert list(tmp_path.glob("jaxcoll-*/rank-0.jsonl"))


def test_a_handler_that_passes_sigterm_on_reaches_those_before_it_once(tmp_path):
    script = """
        import faulthandler, signal, jax, jaxcoll, numpy as np
        from processes import status_of_terminated_child

        jax.pmap(lambda x: jaxcoll.allreduce(x, "data"), "data")(np.ones(2)).block_until_ready()
        assert not jaxcoll.should_stop()
        faulthandler.register(signal.SIGTERM, all_threads=False, chain=True)
        assert not jaxcoll.should_stop()
        assert (status := status_of_terminated_child()) == -signal.SIGTERM, status

        for _ in range(2):
            signal.raise_signal(signal.SIGTERM)
            assert jaxcoll.should_stop()
    """
    (rank,) = forks.run_job(script, 1, devices=2, env={"TMPDIR": tmp_path}).assert_ok()
    assert rank.stderr.count("Stack (most recent call first)") == 3
    assert list(tmp_path.glob("jaxcoll-*/rank-0.jsonl"))


def test_jaxs_preemption_service_still_gets_the_signal():
    script = """
        import signal, time, jaxcoll
        from jax.experimental.multihost_utils import reached_preemption_sync_point

        jaxcoll.init()
        assert not jaxcoll.should_stop()
        if jaxcoll.rank() == 1:
            signal.raise_signal(signal.SIGTERM)
        assert jaxcoll.should_stop()
        assert any(time.sleep(0.05) or reached_preemption_sync_point(i) for i in range(1000))
    """
    forks.run_job(script, 2, env={"JAX_ENABLE_PREEMPTION_SERVICE": "true"}).assert_ok()


def test_should_stop_is_refused_under_jit():
    with pytest.raises(ValueError, match=r"jaxcoll: should_stop .* under jit"):
        jax.jit(jaxcoll.should_stop)()


def test_the_last_good_state_outlives_a_failed_call_that_donates():
    script = f"""{LOOP}
    def train_step(state, step):
        if step == 25 and rank == 1:
            state.block_until_ready()
            os.kill(os.getpid(), signal.SIGKILL)
        inputs.append(state)
        return donating(state)

    inputs, save_alone = [], save
    try:
        exec(keeping_loop)
    finally:
        print("donated", all(x.is_deleted() for x in inputs[:25]))
    """
    ranks = forks.run_job(script, 2)
    assert ranks.returncodes == [1, -signal.SIGKILL], ranks
    assert forks.printed(ranks)[0] == "saved 20 [20.]\ndonated True\n", ranks
    assert re.search("jaxcoll: .*rank 1", ranks[0].stderr)


def test_a_host_that_is_cut_off_does_not_keep_the_coordinator_and_its_port():
    script = "import time, jaxcoll; jaxcoll.init(); print('ready'); time.sleep(100)"
    with (
        needs.make_cluster([2]) as cluster,
        forks.Job(script, 2, hosts=cluster.hosts) as job,
    ):
        ranks = [job.start(rank) for rank in range(2)]
        for rank in range(2):
            job.wait_for_output(rank, "ready")
        cluster.switch.shell("ip link set node1 nomaster")
        for process in ranks:
            process.kill()
        try:
            assert_none_left(job.directory)
        finally:
            for process in running_in(job.directory):
                process.kill()
