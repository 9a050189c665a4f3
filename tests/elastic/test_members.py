"""Workers leave and join real jobs, each in a way that has a name. churn.py does it at random."""

import signal
import time

import pytest

import churn
import forks
import needs
from jobs import wait_until
from logged_jobs import LoggedJob, cut
from processes import assert_none_left

# With a coordinator's own PRELUDE: it dies once it has told `told` members that step 5 took effect.
DIE_IN_A_COMMIT = """
import os
from jaxcoll._src.runtime.elastic import messages, service

def send(self, workers, message, send=service.Service.send):
    if isinstance(message, messages.Commit) and message.mark.steps == 5:
        send(self, list(workers)[:{told}], message)
        os._exit(9)
    send(self, workers, message)

service.Service.send = send
"""


def test_any_rank_may_go_in_any_way_and_a_slow_one_stays():
    with LoggedJob(4, env={"JAXCOLL_HEARTBEAT_TIMEOUT": 4}) as job:
        job.found()
        job.order(1, "before hold 6")  # Longer than a silent worker is borne.
        wait_until(lambda: not (job.directory / "order-1").exists(), "the order to be taken")
        job.await_members([0, 1, 2, 3])
        assert all(who == [0, 1, 2, 3] for who in job.members_by_step())

        job.order(0, "after die")
        assert job.await_members([1, 2, 3]) == [1, 2, 3]
        job.signal(1, signal.SIGSTOP)
        job.await_members([2, 3])
        job.signal(1, signal.SIGCONT)
        assert job.await_members([1, 2, 3]) == [2, 3, 1]

        job.order(2, "before raise")
        raised = job.await_exit(2)
        assert raised.returncode == 1 and "ZeroDivisionError: as ordered" in raised.stderr
        job.await_members([1, 3])
        job.signal(3, signal.SIGTERM)
        assert job.await_exit(3).returncode == 143
        job.await_members([1])
        job.finish([1])

        last = max(step for step, logged in job.steps.items() if 3 in logged)
        assert job.outcome(3) == ["Left", last, job.check()[last - 1]]
        assert job.members_by_step()[last] == [1]
        assert "rank 0 (" in job.results()[1].stderr and ") died." in job.results()[1].stderr
        assert_none_left(job.directory)


def test_newcomers_hold_up_nobody_and_only_those_that_fit_stay():
    with LoggedJob(1) as job:
        job.found()
        (job.directory / "compiling-1").touch()
        job.add()
        wait_until((job.directory / "warming-1").exists, "the newcomer to warm up")
        job.await_members([0])
        (job.directory / "compiling-1").unlink()
        job.await_members([0, 1])

        job.order(2, "before differ")
        (job.directory / "compiling-6").touch()
        misfits = {
            job.add(): "differs between ranks",
            job.add({"EXTRA_LEAF": 1}): "state['extra']: float32[3] here, missing in the job",
            job.add({"JAXCOLL_ALGORITHM": "ring"}): "differ in JAXCOLL_ALGORITHM",
            job.add({"JAXCOLL_ELASTIC": None}): "Set JAXCOLL_ELASTIC=1",
        }
        late = job.add()
        for id, words in misfits.items():
            result = job.await_exit(id)
            assert result.returncode == 1 and words in result.stderr, result.stderr
        wait_until((job.directory / f"warming-{late}").exists, "the latecomer to warm up")
        job.await_members([0, 1])
        job.finish([0, 1])
        (job.directory / f"compiling-{late}").unlink()
        assert job.await_exit(late).returncode == 0 and job.outcome(late)[:2] == ["Left", 0]


def test_an_exception_on_every_rank_ends_the_job_at_once():
    with LoggedJob(2, env={"JAXCOLL_MIN_SIZE": 2}) as job:
        job.start_coordinator()
        for _ in range(2):
            job.order(len(job.processes), "after raise")
            job.add()
        coordinator, *workers = job.wait()
        assert coordinator.returncode == 1 and "raised ZeroDivisionError" in coordinator.stderr
        for worker in workers:
            assert worker.returncode == 1 and "ZeroDivisionError: as ordered" in worker.stderr


def test_below_the_minimum_the_job_waits_and_then_gives_the_state():
    with LoggedJob(2) as job:
        job.start_coordinator({"JAXCOLL_MIN_SIZE": 2, "JAXCOLL_START_TIMEOUT": 20})
        job.await_members([job.add(), job.add()])
        job.signal(1, signal.SIGKILL)
        job.await_members([2, job.add()])
        job.signal(2, signal.SIGKILL)
        assert "needs at least 2 workers" in job.await_exit(3).stderr
        digests = job.check()
        assert job.outcome(3) == ["Interrupted", len(digests), digests[-1]]
        assert min(map(len, job.members_by_step())) == 2


@pytest.mark.parametrize(("told", "steps"), [(0, 4), (1, 5)])
def test_all_get_one_state_if_the_coordinator_dies_in_a_commit(told, steps):
    with LoggedJob(2) as job:
        job.start_coordinator({"PRELUDE": DIE_IN_A_COMMIT.format(told=told)})
        ids = [job.add(), job.add()]
        for result in job.wait()[1:]:
            assert "Interrupted" in result.stderr and "[kind=coordinator]" in result.stderr
        digests = job.check()
        assert [job.outcome(id) for id in ids] == [["Interrupted", steps, digests[-1]]] * 2


def test_a_coordinator_that_was_stopped_loses_nobody():
    with LoggedJob(2, env={"JAXCOLL_HEARTBEAT_TIMEOUT": 4}) as job:
        job.start_coordinator()
        ids = job.await_members([job.add(), job.add()])
        job.signal(0, signal.SIGSTOP)
        wait_until(
            lambda: all("lost the coordinator" in job.results()[id].stderr for id in ids),
            "the workers to notice",
        )
        job.signal(0, signal.SIGCONT)
        job.await_members(ids)
        job.finish(ids)


def test_a_partition_leaves_one_side_going_on_or_none():
    with needs.make_cluster([3]) as cluster, LoggedJob(2, hosts=cluster.hosts) as job:
        middle, left, right = cluster.hosts
        job.start_coordinator(host=middle)
        patience = {"JAXCOLL_START_TIMEOUT": 10}
        ids = job.await_members([job.add(patience, host=host) for host in (left, right)])
        for others in ([right], [middle, right]):
            mend = cut(left, *others)
            job.await_step(lambda who: len(who) == 1, "of one worker")
            time.sleep(0.5)  # For the other to go on too, if it could.
            mend()
            job.await_members(ids)

        cut(middle, left, right)  # The coordinator's host is lost.
        for id in ids:
            assert "could not reach the coordinator" in job.await_exit(id).stderr
        digests = job.check()
        assert [job.outcome(id) for id in ids] == [["Interrupted", len(digests), digests[-1]]] * 2


RESTORING = """
    import os, numpy as np, jaxcoll
    from jaxcoll._src.training.elastic_state import sharing

    jaxcoll.init()
    rank = jaxcoll.rank()
    state = np.full(3, 100 if str(rank) in os.environ["RESTORERS"] else 0)
    if rank == 0:
        sharing._send = lambda *_: os._exit(9)
    try:
        print(jaxcoll.elastic.run(lambda x: x + 1, state, until=lambda x: x[0] % 100 == 2)[0])
    except jaxcoll.elastic.Interrupted as error:
        print(error.steps, "before it had given the others its state" in str(error))
"""


@pytest.mark.parametrize(("restorers", "printed"), [("0", "0 True\n"), ("02", "102\n")])
def test_no_fresh_state_replaces_the_checkpoint_of_a_rank_0_that_dies(restorers, printed):
    ranks = forks.run_job(RESTORING, 3, env={"JAXCOLL_ELASTIC": 1, "RESTORERS": restorers})
    assert forks.printed(ranks) == ["", printed, printed], ranks[1].stderr


# Rank 0 learns of step 2 only from the next generation, and gets SIGTERM while that starts.
TERMINATED_IN_A_REGROUP = """
    import os, signal, jaxcoll
    from jaxcoll._src.runtime.elastic import member, messages

    def handle(self, channel, message, handle=member.Member._handle):
        if isinstance(message, messages.Commit) and message.mark == (0, 1, 2):
            return self.generation.abort("a fault that passes.")
        handle(self, channel, message)

    def fail_to_open(self, peers):
        signal.raise_signal(signal.SIGTERM)
        raise OSError("a second fault")

    if os.environ["JAXCOLL_RANK"] == "0":
        member.Member._handle = handle
    jaxcoll.init()
    if jaxcoll.rank() == 0:
        member.Generation.open = fail_to_open
    seen, run = [], jaxcoll.elastic.run
    try:
        print(run(lambda n: n + 1, 0, until=lambda n: n == 4, on_commit=seen.append))
    except jaxcoll.elastic.Left as left:
        print(left.state, left.steps, left.code)
    print(seen)
"""


def test_on_commit_gets_the_last_step_after_a_sigterm_in_a_regroup():
    ranks = forks.run_job(TERMINATED_IN_A_REGROUP, 2, env={"JAXCOLL_ELASTIC": 1}).assert_ok()
    assert forks.printed(ranks) == ["2 2 143\n[1, 2]\n", "4\n[1, 2, 3, 4]\n"]


def test_churn():
    churn.run(seed=1, events=14)


PROGRAM = """
    import os, numpy as np, jaxcoll

    jaxcoll.init()
    rank, size = jaxcoll.rank(), jaxcoll.size()
    assert jaxcoll.allreduce(np.int32(1)) == size
    seen, state = [], np.int32(0)
    for end in (3, 5):
        state = jaxcoll.elastic.run(
            lambda state: state + jaxcoll.allreduce(np.int32(1)),
            state,
            until=lambda state: rank == size - 1 and state >= end * size,
            on_commit=lambda state: seen.append(int(state) // size),
        )
    assert jaxcoll.elastic.run(None.__eq__, state, until=lambda state: True) == state
    print(seen, jaxcoll.allgather_object(rank))
"""


@pytest.mark.parametrize(("size", "elastic"), [(2, 1), (2, 0), (1, 1), (1, 0)])
def test_calls_before_between_and_after_runs_in_any_job(size, elastic):
    ranks = forks.run_job(PROGRAM, size, env={"JAXCOLL_ELASTIC": elastic}).assert_ok()
    assert forks.printed(ranks) == [f"[1, 2, 3, 4, 5] {list(range(size))}\n"] * size


REUSED_MEMORY = """
    import resource, jax.numpy as jnp, numpy as np, jaxcoll

    faults = []

    def step(state):  # NumPy allocates on this thread. XLA would on any of its own.
        [np.ones(1 << 20, np.uint8) for _ in range(24)]
        faults.append(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt)
        return state

    jaxcoll.init()
    jaxcoll.elastic.run(step, jnp.zeros(1), until=lambda _: len(faults) == 12)
    print(faults[-1] - faults[2])
"""


def test_steps_reuse_the_memory_that_they_free():
    (rank,) = forks.run_job(REUSED_MEMORY, 1, env={"JAXCOLL_ELASTIC": 1}).assert_ok()
    assert int(rank.stdout) < 24 * 256  # The pages of one step, in nine.


MANY_GENERATIONS = """
    import contextlib, pathlib, time, numpy as np, psutil, jaxcoll
    from jaxcoll._src.runtime.elastic import member

    tried, held = set(), []

    def send_late(n, other):  # The receiver then waits on a spare thread.
        time.sleep(0.01)
        jaxcoll.send(np.int32(n), other)

    def step(n):
        other = 1 - jaxcoll.rank()
        if n not in tried and n % 2 == other:
            tried.add(n)
            member.current().generation.abort("a fault that passes.")
        if other == 1:  # In turn, since ranks that send at once may open two connections.
            send_late(n, other)
        assert jaxcoll.recv(np.int32(0), other) == n
        if other == 0:
            send_late(n, other)
        return n + int(jaxcoll.allreduce(np.int32(1))) // 2

    def count(n):
        names = []
        for path in pathlib.Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError):  # It has just ended.
                names.append((path / "comm").read_text().strip())
        spare = names.count("jaxcoll-spare")
        held.append([psutil.Process().num_fds(), len(names) - spare, spare])

    jaxcoll.elastic.run(step, 0, until=lambda n: n == 24, on_commit=count)
    assert member.current().generation.start.generation == len(held) == 24
    descriptors, threads, spare = np.transpose(held)
    for counts in (descriptors, threads):
        assert min(counts[-4:]) <= max(counts[:4]), held
    # That pool gains a thread when a wait begins just before the last one's thread is idle.
    assert 1 <= spare[-1] <= 4, held
"""


def test_generations_leave_no_descriptor_or_thread_behind():
    forks.run_job(MANY_GENERATIONS, 2, env={"JAXCOLL_ELASTIC": 1}, engine="net").assert_ok()


MISTAKES = """
    import os, time, numpy as np, pytest, jaxcoll

    if "JAXCOLL_RANK" in os.environ:
        with pytest.raises(jaxcoll.UsageError, match="Pass a function of the state"):
            jaxcoll.elastic.run(abs, 0, until=10)
        jaxcoll.init()
        print("begun")
        while not os.path.exists("tried"):
            time.sleep(0.05)
        with pytest.raises(jaxcoll.UsageError, match="Return the new state"):
            jaxcoll.elastic.run(lambda state: None, 0, until=bool)
        with pytest.raises(jaxcoll.UsageError, match="has left its elastic job"):
            jaxcoll.elastic.run(abs, 0, until=bool)
    else:
        os.environ["JAXCOLL_SECRET"] = "another"
        with pytest.raises(jaxcoll.JobError, match="differ in their secret"):
            jaxcoll.init()
        del os.environ["JAXCOLL_SECRET"]
        jaxcoll.init()
        assert (jaxcoll.rank(), jaxcoll.size(), jaxcoll.elastic.is_warming_up()) == (1, 2, True)
        with pytest.raises(Exception, match="joins an elastic job that is running"):
            np.asarray(jaxcoll.allreduce(np.ones(1)))
        open("tried", "w").close()
"""


def test_mistakes():
    with forks.Job(MISTAKES, 1, env={"JAXCOLL_ELASTIC": 1, "JAXCOLL_SECRET": None}) as job:
        job.start(0)
        job.wait_for_output(0, "begun")
        job.start(None, {"JAXCOLL_SIZE": None})
        job.wait().assert_ok()


def test_an_elastic_worker_does_not_join_a_fixed_job():
    with LoggedJob(2) as job:
        job.start_coordinator({"JAXCOLL_ELASTIC": None})
        assert "does not admit elastic workers" in job.await_exit(job.add()).stderr
