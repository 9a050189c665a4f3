"""Under `jaxcoll run`, a script joins the job with no change to it, and its children do not."""

import os
import subprocess
import sys
import textwrap

import pytest

from jobs import TESTS, environment
from processes import assert_none_left

# Two devices in each process, by an option that must come before JAX starts.
OPTION = "jax.config.update('jax_num_cpu_devices', 2)\n"
SUM = """
mesh = jax.make_mesh((jax.device_count(),), ("x",))
x = jax.device_put(np.arange(4.0), jax.NamedSharding(mesh, jax.P("x")))
total = jax.jit(lambda x: x.sum()).lower(x).compile()
import jaxcoll
print("result", jax.process_count(), total(x), [each.engine for each in jaxcoll.explain(total)])
"""
JOINED = ["2 6.0 ['shm']"] * 2


@pytest.fixture
def run(tmp_path):
    """Gives what the ranks print after the word 'result'."""

    def run(script, *command, processes=2, env=None, fails=False):
        (tmp_path / "train.py").write_text(textwrap.dedent(script))
        launcher = [sys.executable, TESTS / "support/without_jax.py", "run", "-np", str(processes)]
        result = subprocess.run(
            [*launcher, *(command or ["train.py"])],
            env=environment(env),
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=150,
        )
        assert bool(result.returncode) == fails, result.stdout + result.stderr
        lines = sorted(result.stdout.splitlines())
        return result.stderr if fails else [x.split("result ")[1] for x in lines if "result " in x]

    yield run
    assert_none_left(tmp_path)


@pytest.mark.parametrize(
    ("start", "end", "command"),
    [
        # The first use of JAX is within a trace, and the script has replaced its own process.
        (
            "if len(sys.argv) == 1: os.execv(sys.executable, [*sys.orig_argv, 'again'])\n"
            f"{OPTION}jax.jit(jax.vmap(lambda x: x * jax.device_count(), axis_name='i'))"
            "(np.ones(2))",
            "",
            [sys.executable, "-m", "train"],
        ),
        (
            f"jax.distributed.initialize()\nassert jax.distributed.is_initialized()\n{OPTION}",
            "jax.distributed.shutdown()",
            ["sh", "-c", f"{sys.executable} train.py; exit $?"],
        ),
        (
            f"jax.distributed.initialize()\n{OPTION}import jaxcoll\njaxcoll.init(timeout=77)",
            "assert jaxcoll._src.runtime.world.peek().settings.timeout == 77",
            [],
        ),
    ],
    ids=["neither", "initialize", "both"],
)
def test_a_script_joins_and_its_collectives_are_carried(run, start, end, command):
    assert run(f"import os, sys, jax, numpy as np\n{start}\n{SUM}{end}", *command) == JOINED


def test_threads_that_look_up_the_back_end_at_once_get_a_carried_job(run):
    start = """
import concurrent.futures
lookups = [jax.local_devices, jax.process_count, jax.devices]
with concurrent.futures.ThreadPoolExecutor(3) as threads:
    list(threads.map(lambda lookup: lookup(), lookups))
"""
    assert run(f"import jax, numpy as np\n{OPTION}{start}{SUM}") == JOINED


def test_an_explicit_call_joins_also_under_a_wrapper_in_python(run, tmp_path):
    (tmp_path / "wrapper.py").write_text("import subprocess, sys; subprocess.run(sys.argv[1:])")
    script = "import jaxcoll; print('result', jaxcoll.allreduce(jaxcoll.rank() + 1))"
    assert run(script, "wrapper.py", sys.executable, "train.py") == ["3", "3"]


PATH = [str(TESTS.parent), *sys.path]
REPLACING_THE_PATH = ["env", f"PYTHONPATH={os.pathsep.join(PATH)}", sys.executable, "train.py"]


def test_a_python_that_ignores_the_launchers_path_joins(run):
    by_rank = f"exec {sys.executable} $([ $JAXCOLL_RANK = 0 ] && echo -I || echo -ES) train.py"
    script = f"import sys\nsys.path[:] = {PATH}\nimport jax, numpy as np\n{OPTION}{SUM}"
    assert run(script, "sh", "-c", by_rank) == JOINED


@pytest.mark.parametrize("command", [[], REPLACING_THE_PATH], ids=["plain", "another path"])
def test_children_do_not_join_even_if_they_use_jax_first(run, command):
    script = """
        import multiprocessing, os, subprocess, sys

        def count(who):
            import jax
            print("result", who, jax.process_count())

        def start(method):
            child = multiprocessing.get_context(method).Process(target=count, args=[method])
            child.start()
            child.join()

        if __name__ == "__main__":
            if os.environ["JAXCOLL_RANK"] == "0":
                subprocess.run([sys.executable, "-c", "import train; train.count('command')"])
            else:
                start("spawn")
            import jax
            start("fork")
            count("rank")
    """
    expected = ["command 1", "fork 1", "rank 2", "fork 1", "rank 2", "spawn 1"]
    assert run(script, *command) == expected


def test_the_users_sitecustomize_runs_and_a_script_without_jax_imports_none(run, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/sitecustomize.py").write_text("mark = 7")
    script = """
        import importlib.util, sitecustomize, sys
        assert importlib.util.find_spec("jax").loader.is_package("jax")
        print("result", sitecustomize.mark, {"jax", "jaxcoll"} & set(sys.modules))
    """
    assert run(script, env={"PYTHONPATH": tmp_path / "own"}) == ["7 set()"] * 2


def test_a_size_of_one_keeps_the_processes_apart(run):
    script = "import jax; jax.distributed.initialize(); print('result', jax.process_count())"
    assert run(script, "env", "JAXCOLL_SIZE=1", sys.executable, "train.py") == ["1", "1"]


@pytest.mark.parametrize(
    ("script", "error"),
    [
        ("import jax; jax.distributed.initialize(num_processes=3)", "was given 3"),
        ("import sys; sys.modules['jaxcoll'] = None; import jax", "Install jaxcoll for that"),
    ],
)
def test_a_script_that_cannot_join_does_not_run_alone(run, script, error):
    assert error in run(script, fails=True)
