import importlib.metadata
import os
import runpy
import site
import sys

import pytest

import jobs

# Tests in this process get eight CPU devices, unless the caller has chosen otherwise.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")

# NumPy's idle threads would spin for a tenth of a second in every process that a test starts.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# This process collects garbage as seldom as those that it starts.
runpy.run_path(str(jobs.TESTS / "support/sitecustomize.py"))

# Half of the time would go to optimising small programs that run once.
QUICK_COMPILATION = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1 --xla_cpu_use_fusion_emitters=false"
)
# How a process ends matters to these, so theirs destroy every object. See support/sitecustomize.py.
WITH_WHOLE_EXIT = ("releases/", "test_faults", "test_worlds", "test_sessions")
# The jobs of these depend on XLA's code, or are programs as users run them.
WITH_XLAS_DEFAULTS = ("docs/", "releases/", "intercept/", "test_ordering", "training/test_jobs")


def pytest_configure(config):
    """Newer releases, which abort at a flag that has gone, and GPUs keep to XLA's defaults."""
    is_for_gpus = os.environ["JAX_PLATFORMS"] != "cpu" or any("tests/gpu" in x for x in config.args)
    if importlib.metadata.version("jaxlib").startswith("0.10.") and not is_for_gpus:
        os.environ.setdefault("XLA_FLAGS", QUICK_COMPILATION)


@pytest.fixture(autouse=True)
def _defaults_where_they_matter(request):
    if any(part in request.node.nodeid for part in WITH_WHOLE_EXIT):
        jobs.OVERRIDES["COLLECT_AT_EXIT"] = 1
    matters = any(part in request.node.nodeid for part in WITH_XLAS_DEFAULTS)
    if matters and os.environ.get("XLA_FLAGS") == QUICK_COMPILATION:
        jobs.OVERRIDES["XLA_FLAGS"] = None
    yield
    jobs.OVERRIDES.clear()


@pytest.fixture(autouse=True)
def _forget_failed_callbacks():
    """`jax.effects_barrier` would raise their errors in a later test."""
    yield
    if dispatch := sys.modules.get("jax._src.dispatch"):
        dispatch.runtime_tokens.output_runtime_tokens.clear()


@pytest.fixture(scope="session", autouse=True)
def _keep_records_out_of_tmp(tmp_path_factory):
    """A rank that fails or is terminated saves its recent calls under TMPDIR."""
    os.environ["TMPDIR"] = str(tmp_path_factory.mktemp("tmp"))


@pytest.fixture(scope="session", autouse=True)
def _keep_the_secret_out_of_the_real_home(tmp_path_factory):
    if "JAXCOLL_COORDINATOR" in os.environ:  # This is a rank, which shares its job's home.
        return
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    os.environ.setdefault("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    os.environ.pop("JAXCOLL_SECRET_FILE", None)
    os.environ["HOME"] = str(tmp_path_factory.mktemp("home"))
