"""The CPU engines' memory is bounded and private, and a message may be of any size."""

import json
import os

import numpy as np
import psutil
import pytest

import forks
import needs
from jobs import run_job


def test_shared_memory_is_small_private_and_nameless():
    script = """
        import glob, os, stat, jax.numpy as jnp, jaxcoll

        def describe():
            links = filter(os.path.exists, glob.glob("/proc/self/fd/*"))
            (link,) = [each for each in links if "memfd:jaxcoll-coll" in os.readlink(each)]
            status = os.stat(link)
            return status.st_blocks * 512, stat.S_IMODE(status.st_mode), status.st_nlink

        vars(os).pop("memfd_create", None)  # As in conda's Python.
        jaxcoll.init()
        assert jaxcoll.allreduce(1) == 2  # A participant's first call reserves its buffers.
        before = describe()
        assert (jaxcoll.allreduce(jnp.ones(1 << 24)) == 2).all()
        size, mode, names = describe()
        assert (size, mode, names) == before, "a page was first used without being reserved"
        assert size < 4 << 20 and mode == 0o600 and names == 0
        assert "/dev/shm" not in open("/proc/self/maps").read()
    """
    run_job(script, 2).assert_ok()


def test_memory_that_cannot_be_had_is_an_error_and_no_sigbus():
    # A file on a small tmpfs runs out of pages as an anonymous one does when memory is short.
    script = """
        import os, jaxcoll, numpy as np
        from jaxcoll._src.backends.cpu import shm

        shm._create_file = lambda _: os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR)
        jaxcoll.init()
        jaxcoll.allreduce(np.ones(1 << 20, np.float32)).block_until_ready()
    """
    env = {"JAXCOLL_COORDINATOR": "localhost:29500"}
    with needs.make_cluster([1]) as cluster:
        cluster.hosts[0].shell("mount -t tmpfs -o size=64k tmpfs /dev/shm")
        ranks = forks.run_job(script, 2, env=env, hosts=cluster.hosts * 2)
    assert ranks.returncodes == [1, 1], ranks
    assert all("jaxcoll: " in rank.stderr for rank in ranks), ranks
    assert "KiB of shared memory: No space left on device. Free memory" in str(ranks)


@pytest.mark.parametrize("engine", ["shm", "net"])
def test_a_million_calls_of_mixed_sizes_leave_memory_and_open_files_flat(engine):
    calls = 10**6
    script = f"""
        import ctypes, json, os, jax, jax.numpy as jnp, numpy as np, psutil, jaxcoll
        from jax.sharding import PartitionSpec as P

        if "{engine}" == "net":
            os.environ["JAXCOLL_HOST_ID"] = os.environ["JAXCOLL_RANK"]
        jaxcoll.init()
        assert jaxcoll.engine() == "{engine}"

        def make_calls(axis):
            def five_calls(_, small):
                a, b, c = small
                a = jaxcoll.allreduce(a, axis, op="mean")
                b = jaxcoll.reduce_scatter(jaxcoll.allgather(b, axis), axis, op="mean")
                c = jaxcoll.alltoall(c, axis)
                return a, b, jaxcoll.allreduce(c, axis, op="mean", compression="bf16")

            def a_thousand_calls(_, values):
                small, medium = values
                medium = [jaxcoll.allreduce(each, axis, op="mean") for each in medium]
                return jax.lax.fori_loop(0, 199, five_calls, small), medium

            def run(thousands, values, large):
                large = jaxcoll.allreduce(large, axis, op="mean")
                return jax.lax.fori_loop(0, thousands, a_thousand_calls, values), large

            return run

        options = dict(mesh=jaxcoll.mesh(), in_specs=P(), out_specs=P(), check_vma=False)
        programs = jax.jit(make_calls(None)), jax.jit(jax.shard_map(make_calls("data"), **options))
        small = np.ones(1, "f4"), np.ones(257, "f4"), np.ones((2, 100), "f4")
        medium = [np.ones(size, "f4") for size in (0, 1_001, 5_001, 20_001, 70_001)]
        # Where no core is spare, only a tree's later buckets go to the progress thread.
        values = (small, medium), [np.ones(size, "f4") for size in (1, 2**21 + 1)]
        inputs = jax.device_put(values), jaxcoll.replicate(values, jaxcoll.mesh())

        def make(calls):
            for program, arguments in zip(programs, inputs):
                results = jax.tree.leaves(program(calls // 2000, *arguments))
                assert all((np.asarray(each) == 1).all() for each in results)

        class Heap(ctypes.Structure):
            _fields_ = [("counts", ctypes.c_size_t * 10)]

        libc, process = ctypes.CDLL(None), psutil.Process()
        libc.mallinfo2.restype = Heap

        def measure():
            libc.malloc_trim(0)
            counts = libc.mallinfo2().counts
            heap = counts[4] + counts[7]  # In use: mapped blocks, and the others.
            return heap, process.memory_info().rss, process.num_fds()

        make(10_000)
        print(json.dumps([measure(), *(make({calls} // 10) or measure() for _ in range(10))]))
    """
    env = {"JAXCOLL_BUCKET_BYTES": 8 << 20}
    for output in forks.printed(forks.run_job(script, 2, timeout=170, env=env).assert_ok()):
        heap, resident, files = np.diff(json.loads(output), axis=0).T
        assert not files.any(), output
        # A leak grows in every tenth of the run. A bounded pool of buffers may grow in a few.
        assert np.median(heap) < 32 << 10 and np.median(resident) < 512 << 10, output
        assert heap.sum() < 12 << 20 and resident.sum() < 32 << 20, output


@pytest.mark.skipif(
    psutil.virtual_memory().available < 11 << 30 and not os.environ.get("CI"),
    reason="needs 11 GiB of free memory",
)
def test_more_than_two_to_the_31_elements():
    script = """
        import jax, jax.numpy as jnp, numpy as np, jaxcoll

        jaxcoll.init()

        @jax.jit
        def add(pattern):
            total = jaxcoll.allreduce(jnp.broadcast_to(pattern, (2**31 // 251 + 9, 251)))
            return total.min(0), total.max(0)

        pattern = np.arange(251, dtype=np.uint8)
        for extreme in add(pattern + np.uint8(jaxcoll.rank())):
            assert (extreme == pattern + pattern + 1).all()
    """
    run_job(script, 2).assert_ok()
