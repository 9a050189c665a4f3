"""The checks of `make test-gpu`, which stages.py runs one by one.

One GPU is enough: the processes of a job then share it. With GPU_TEST_DOUBLES set, they run over
the doubles instead, which is how CI keeps them working.
"""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

from jaxcoll import _native
from jobs import Job, environment
from nvidia_files import ROOT
from scenarios import PRELUDE, check_fault, run_suite

ON_DOUBLES = bool(os.environ.get("GPU_TEST_DOUBLES"))
# Less than stages.py allows, so that a job that hangs still shows its ranks' output and stacks.
SECONDS = float(os.environ.get("GPU_TEST_SECONDS", 170))

# Saves the bytes of many calls' results, to compare with those of the same job on the CPU.
MANY_CALLS = """
import jax.numpy as jnp
jaxcoll.init()
print(jaxcoll.engine())
directory, between_hosts = sys.argv[1], sys.argv[2] == "True"
random = np.random.default_rng(jaxcoll.rank())
dtypes = [np.float32, jnp.bfloat16, np.float16]
tree = [
    random.normal(size=(jaxcoll.size(), n)).astype(dtypes[n % 3])
    for n in [1, 2, 3, 77, 1000, 4099, 30_003, *range(100, 170)]
]
large = random.normal(size=800_001).astype(jnp.bfloat16)

def calls(tree, large):
    # With more than two, NCCL's sums and our residuals may differ from the CPU's.
    few = jaxcoll.size() <= 2
    results = {op: jaxcoll.allreduce([tree, large], op=op) for op in ["max"] + ["mean"] * few}
    results["scattered"] = jaxcoll.reduce_scatter(tree[:7], op="min")
    for codec in () if between_hosts else ("bf16", "fp16", "int8", "fp8", "int4", "sign"):
        results[codec] = [
            jaxcoll.allreduce(tree if codec == "int8" else tree[:7], op="mean", compression=codec),
            jaxcoll.allgather(tree[:7], compression=codec),
            jaxcoll.reduce_scatter(tree[:7], compression=codec),
            jaxcoll.allreduce_with_residual(tree[:6], compression=codec)[: 1 + few],
        ]
    if few and not between_hosts:
        reducer = jaxcoll.optax.allreduce_gradients(compression="int4")
        state = reducer.update(tree[:6], reducer.init(tree[:6]))[1]
        results["feedback"] = reducer.update(tree[:6], state, loss_scale=4)
    return results

results = jax.tree.leaves_with_path(jax.device_get(jax.jit(calls)(tree, large)))
by_path = {jax.tree_util.keystr(path): x.reshape(-1).view(f"u{x.itemsize}") for path, x in results}
np.savez(f"{directory}/{jaxcoll.engine()}-{jaxcoll.rank()}", **by_path)
"""


@pytest.fixture(scope="module")
def gpu(request):
    """The variables of a job on the GPU."""
    if ON_DOUBLES:
        return request.getfixturevalue("doubles")
    try:
        _native.identify_gpus()
    except RuntimeError as error:
        (pytest.fail if os.environ.get("REQUIRE_GPU") else pytest.skip)(f"needs a GPU: {error}")
    return {"JAX_PLATFORMS": "cuda,cpu", "NCCL_DEBUG": "WARN", "NCCL_SOCKET_IFNAME": "lo"}


def run(script, processes, env, *args, host_each=False):
    """Gives the output of rank 0."""
    with Job(PRELUDE + script, processes, env=env, args=args) as job:
        for rank in range(processes):
            job.start(rank, {"JAXCOLL_HOST_ID": f"host-{rank}" if host_each else None})
        return job.wait(SECONDS).assert_ok()[0].stdout


def run_file(path, processes, env, *args):
    script = f"import runpy; runpy.run_path({str(ROOT / path)!r}, run_name='__main__')"
    print(output := run(script, processes, env, *args))
    return output


def test_jax_finds_a_gpu(gpu):
    script = 'print("JAX", jax.__version__, "with", [d.device_kind for d in jax.devices("cuda")])'
    print(run(script, 1, gpu))


def test_doctor(gpu):
    command = [sys.executable, "-m", "jaxcoll", "doctor"]
    subprocess.run(command, env=environment(gpu), timeout=SECONDS, check=True)


@pytest.mark.parametrize("processes", [1, 2])
def test_self_test(gpu, processes):
    script = "jaxcoll.init(); print(jaxcoll.engine(), jaxcoll.allreduce(np.int32(3)))"
    assert f"nccl {3 * processes}\n" in run(script, processes, gpu)


@pytest.mark.parametrize(("processes", "hosts"), [(1, 1), (2, 1), (3, 1), (2, 2)])
def test_the_bits_of_the_cpu(gpu, processes, hosts, tmp_path):
    assert "nccl\n" in run(MANY_CALLS, processes, gpu, tmp_path, hosts > 1, host_each=hosts > 1)
    assert "shm\n" in run(MANY_CALLS, processes, {}, tmp_path, hosts > 1)
    for rank in range(processes):
        ours, theirs = (np.load(tmp_path / f"{engine}-{rank}.npz") for engine in ("nccl", "shm"))
        assert ours.files == theirs.files and len(ours.files) > 80
        for name in ours.files:
            np.testing.assert_array_equal(ours[name], theirs[name], f"rank {rank}: {name}")


@pytest.mark.parametrize("compression", ["exact", "int8"])
def test_train_lm_learns(gpu, compression):
    options = ["--steps", 20 if ON_DOUBLES else 100, "--lr", 3e-3, "--batch", 4]
    options += ["--compression", compression] * (compression != "exact")
    output = run_file("examples/train_lm.py", 2, gpu, *options)
    curve = [float(loss) for loss in re.findall(r"loss (\d+\.\d+)", output)]
    assert "on the nccl engine" in output and curve[-1] < curve[0] - 1


@pytest.mark.parametrize("chosen", ["core", "not core"])
def test_conformance_in_two_processes(gpu, chosen):
    run_suite(gpu, 2, f"{chosen} and not thorough", timeout=SECONDS)


@pytest.mark.parametrize("fault", ["dtype", "length", "op", "exception", "SIGKILL", "SIGSTOP"])
def test_fault(gpu, fault):
    check_fault(gpu, 2, fault)


def test_messages_and_groups(gpu):
    assert "all checked" in run_file("tests/gpu/messages_job.py", 3, gpu)


@pytest.mark.parametrize(
    ("part", "processes", "rows"), [("kernels", 1, 10), ("groups", 2, 4), ("tree", 2, 3)]
)
def test_benchmark(gpu, part, processes, rows):
    output = run_file("benchmarks/gpu.py", processes, gpu, part, *["--kilobytes=16"] * ON_DOUBLES)
    assert len(re.findall(r"^  .* \d+\.\d+( ms)?$", output, re.MULTILINE)) == rows
    if part == "groups":
        assert re.search(r"float32 sum +[\d.]+ +1\.0 +[\d.]+\n", output)
