"""Programs with no explicit call, on real processes."""

import importlib.util
import re
import signal

import pytest

import needs
from forks import Job, printed, run_job
from jaxcoll._src.runtime.network import protocol
from jobs import TESTS
from jobs import run_job as run_new_processes

START = """
    import os, sys, time, jax, jax.numpy as jnp, numpy as np, jaxcoll
    from jax import P
    from jax.sharding import Mesh, NamedSharding

    def spread(values):
        sharding = NamedSharding(Mesh(np.array(jax.devices()), "data"), P("data"))
        return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)

    def engines(function, *arguments):
        compiled = jax.jit(function).lower(*arguments).compile()
        return {each.engine for each in jaxcoll.explain(compiled)}
"""


@pytest.mark.parametrize(
    ("processes", "devices", "engine", "first", "variables"),
    [
        (2, 2, "shm", 0, {"JAXCOLL_BUCKET_BYTES": 1}),
        (2, 1, "net", 4, {}),
        (3, 2, "net", 10, {}),  # The newest XLA aborts while it partitions seed 8.
        (4, 1, "shm", 12, {}),
    ],
)
def test_random_programs_give_xlas_values(processes, devices, engine, first, variables):
    count = 4 if processes == 2 else 2
    options = {"devices": devices, "engine": engine, "env": variables, "timeout": 300}
    job = run_job(
        TESTS / "intercept/sharded_programs.py", processes, args=[first, count], **options
    )
    assert all(re.search(r"carried: \w+ \w+", rank.stdout) for rank in job.assert_ok())


def test_jaxs_own_utilities_are_carried_and_gloo_connects_to_nobody():
    script = f"""{START}
    import psutil
    from jax.experimental import multihost_utils

    def connections():
        return len(psutil.Process().net_connections("tcp"))

    jaxcoll.init()
    rank, before = jaxcoll.rank(), connections()
    assert multihost_utils.process_allgather(np.array(rank)).tolist() == [0, 1]
    assert multihost_utils.broadcast_one_to_all(np.array(rank + 5)) == 5
    multihost_utils.sync_global_devices("here")
    multihost_utils.assert_equal(np.arange(3))
    assert jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(np.full(2, rank + 1)).tolist() == [6, 6]
    x = spread(np.arange(8.0))
    assert x.sum() == 28 and jax.device_put(x, NamedSharding(x.sharding.mesh, P()))[7] == 7
    if {importlib.util.find_spec("orbax") is not None}:
        import orbax.checkpoint as ocp

        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(os.path.abspath("saved"), {{"x": x}})
            checkpointer.wait_until_finished()
            assert checkpointer.restore(os.path.abspath("saved"), {{"x": x}})["x"].sum() == 28
    assert jaxcoll.bytes_sent() > 0 and connections() == before
    """
    assert not any("Gloo" in rank.stdout for rank in run_job(script, 2, devices=2).assert_ok())


@pytest.mark.parametrize("intercept", [1, 0])
def test_gloo_has_no_port_that_other_hosts_can_reach(intercept):
    script = f"""{START}
    import psutil

    jaxcoll.init()
    assert spread(np.arange(4.0)).sum() == 6
    print(*(c.laddr.ip for c in psutil.Process().net_connections("tcp") if c.status == "LISTEN"))
    """
    with needs.make_cluster() as cluster:
        variables = {"JAXCOLL_INTERCEPT": intercept}
        job = run_job(script, 2, hosts=cluster.hosts, env=variables).assert_ok()
    for addresses in printed(job):
        assert any(protocol.plain_ip(ip).is_loopback for ip in addresses.split()) == intercept


def test_the_backward_pass_goes_on_while_a_bucket_waits():
    script = f"""{START}
    import pathlib
    from jobs import wait_until

    jaxcoll.init()
    sign = pathlib.Path("the backward pass has reached the first layer")

    def note(gradient):
        sign.touch()
        return gradient

    watched = jax.custom_vjp(lambda x: x)
    watched.defvjp(lambda x: (x, None), lambda _, g: (jax.pure_callback(note, g, g),))

    def loss(weights, x):
        for layer, weight in enumerate(weights):
            x = jnp.tanh(x @ weight if layer else watched(x @ weight))
        return x.sum()

    def step(weights, x):
        gradients = jax.lax.pmean(jax.grad(loss)(weights, x), "data")
        return jax.tree.map(jnp.subtract, weights, gradients)

    options = dict(mesh=jaxcoll.mesh(), in_specs=P(), out_specs=P(), check_vma=False)
    program = jax.jit(jax.shard_map(step, **options))
    if jaxcoll.rank() == 1:
        wait_until(sign.exists, "rank 0 to compute while its first bucket cannot finish")
    jax.block_until_ready(program([np.eye(1024, dtype="f4")] * 5, np.ones((8, 1024), "f4")))
    """
    run_job(script, 2, engine="net").assert_ok()


def test_turning_it_off():
    script = f"""{START}
    jaxcoll.init(**eval(os.environ["ARGUMENTS"]))
    x = spread(np.arange(4.0))
    assert x.sum() == 6 and engines(jnp.sum, x) == {{"xla"}} and jaxcoll.bytes_sent() == 0
    assert jaxcoll.allreduce(1) == 2
    """
    run_job(script, 2, env={"JAXCOLL_INTERCEPT": 0, "ARGUMENTS": {}}).assert_ok()
    run_job(script, 2, env={"ARGUMENTS": {"intercept": False}}).assert_ok()


def test_xla_has_its_collectives_back_between_two_worlds_on_one_host():
    script = f"""{START}
    def is_carried():
        before = jaxcoll.bytes_sent()
        assert spread(np.arange(4.0)).sum() == 6
        return jaxcoll.bytes_sent() != before

    for _ in range(2):
        jaxcoll.init()
        assert is_carried()
        jaxcoll.shutdown()
        assert not is_carried()
    """
    run_job(script, 2).assert_ok()


def test_a_program_that_was_compiled_before_init_is_compiled_again():
    script = f"""{START}
    rank = int(os.environ["JAXCOLL_RANK"])
    address = os.environ["JAXCOLL_COORDINATOR"]
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    total, x = jax.jit(jnp.sum), spread(np.arange(4.0))
    if rank == 0:
        total.lower(x).compile()
    jaxcoll.init()
    assert total(x) == 6 and jaxcoll.bytes_sent() > 0
    """
    run_job(script, 2, env={"JAXCOLL_TIMEOUT": 30}).assert_ok()


@pytest.mark.parametrize(
    "fault",
    [
        "compilation.add_transformation = lambda *arguments: None",
        "hook.rewrite.rewrite = lambda *arguments: False",
        "hook.hlo.Module.serialize = lambda self: b'nonsense'",
    ],
    ids=["never called", "ignored", "unreadable"],
)
def test_a_hook_that_does_not_work_fails_init(fault):
    script = f"""
    import jaxcoll
    from jaxcoll._src.compat import compilation
    from jaxcoll._src.lowering.intercept import hook
    {fault}
    jaxcoll.init()
    """
    for rank in run_job(script, 2):
        assert rank.returncode and re.search("cannot be carried.*JAXCOLL_INTERCEPT=0", rank.stderr)
        assert rank.stderr.splitlines()[-1].count("cannot be carried") == 1


def test_the_persistent_cache_keeps_each_setting_apart_and_lines_up_to_date(tmp_path):
    script = f"""{START}
    jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    hits = []
    jaxcoll.init()
    jax.monitoring.register_event_listener(lambda name, **_: hits.append(name.endswith("_hits")))
    gradient = jax.jit(jax.grad(lambda w, x: (x @ w).sum()))
    arguments = np.ones(256, "f4"), spread(np.ones((2, 256), "f4"))
    compiled = gradient.lower(*arguments).compile()
    [call] = jaxcoll.explain(compiled)
    print(any(hits), call.engine, call.codec, call.line)
    assert abs(np.asarray(compiled(*arguments)) - 2).max() < 0.05
    """

    def run(moved=0, **variables):
        return printed(run_job("\n" * moved + script, 2, env=variables).assert_ok())[0].split()

    line = script.splitlines().index("    gradient = jax.jit(jax.grad(lambda w, x: (x @ w).sum()))")
    assert run(JAXCOLL_INTERCEPT=0)[:3] == ["False", "xla", "None"]
    assert run() == ["False", "shm", "None", f"script.py:{line + 1}"]
    assert run(JAXCOLL_COMPRESSION="int8")[:3] == ["False", "shm", "int8"]
    assert run(moved=2) == ["True", "shm", "None", f"script.py:{line + 3}"]


FAULTY = f"""{START}
    import signal

    jaxcoll.init()
    total = jax.jit(lambda x: x.sum(0))
    x = spread(np.ones((2, 8), np.float32))
    total(x).block_until_ready()
    if jaxcoll.rank() == 1:
        exec(os.environ["FAULT"])
    try:
        total(x).block_until_ready()
    except (RuntimeError, ValueError) as error:
        print(jaxcoll.failure(error), error, "\\nend")
"""
LINE = FAULTY.splitlines().index("    total = jax.jit(lambda x: x.sum(0))") + 1


@pytest.mark.parametrize("engine", ["shm", "net"])
@pytest.mark.parametrize(
    ("fault", "kind", "ranks"),
    [
        (f"time.sleep(0.2); os.kill(os.getpid(), {signal.SIGKILL})", "died", (1,)),
        (f"os.kill(os.getpid(), {signal.SIGSTOP})", "timeout", (1,)),
        ("sys.exit()", "left", (1,)),
        ("x = spread(np.ones((2, 8), np.int32))", "mismatch", (0, 1)),
        ("x = spread(np.ones((4, 8), np.float32))", "mismatch", (0, 1)),
        (
            "total = jax.jit(jnp.sum, static_argnums=1); total = lambda x, f=total: f(x, 0)",
            "mismatch",
            (0, 1),
        ),
    ],
    ids=["killed", "stopped", "exits", "dtype", "longer batch", "another program"],
)
def test_a_fault_in_a_sharded_jit_is_named(fault, kind, ranks, engine):
    variables = {"FAULT": fault, "JAXCOLL_TIMEOUT": 8 if kind == "timeout" else 600}
    with Job(FAULTY, 2, env=variables, engine=engine) as job:
        job.start(0), job.start(1)
        job.wait_for_output(0, "\nend", timeout=90)
        report = job.results()[0].stdout
    assert f"Failure(kind={kind!r}, ranks={ranks})" in report
    assert "rank 1" in report and f"script.py:{LINE}" in report and "all-reduce #2" in report
    if "int32" in fault:
        assert "float32[8] sum" in report and "int32[8] sum" in report


def test_the_launcher_compresses_gradients_and_records_the_calls(tmp_path):
    script = f"""{START}
    jaxcoll.init()
    gradient = jax.jit(jax.grad(lambda w, x: (x @ w).sum()))
    gradient(np.ones(1 << 16, "f4"), spread(np.ones((2, 1 << 16), "f4"))).block_until_ready()
    print("sent", jaxcoll.bytes_sent())
    """
    launch = f"""
    import pathlib, subprocess, sys, os, textwrap
    pathlib.Path("train.py").write_text(textwrap.dedent({script!r}))
    variables = {{k: v for k, v in os.environ.items() if not k.startswith("JAXCOLL_")}}
    variables["JAXCOLL_TRACE"] = {str(tmp_path)!r}
    for words in ["run -np 2 --compression int8 train.py", "trace {tmp_path}"]:
        subprocess.run([sys.executable, "-m", "jaxcoll", *words.split()], env=variables, check=True)
    """
    [result] = run_new_processes(launch, 1).assert_ok()
    sent = [int(count) for count in re.findall(r"sent (\d+)", result.stdout)]
    assert len(sent) == 2 and all(1 << 16 <= count < 4 * (1 << 16) / 3.5 for count in sent)
    assert "train.py:" in result.stdout
