"""Starts ranks on this host. Each MPI needs its own launcher, and so a job of its own."""

import os
import pathlib
import shutil
import socket
import sys
from collections.abc import Iterator, Sequence

# MPICH's wheel has files of the same names as Open MPI's, so it has a folder to itself.
MPICH = pathlib.Path(sys.prefix, "mpich")
WITH_OWN_JOB = ("MPICH", "XLA's MPI")


def split(peers: Sequence[str]) -> Iterator[list[str]]:
    """The peers of each job. There is at least one."""
    together = [peer for peer in peers if peer not in WITH_OWN_JOB]
    if together or not peers:
        yield together
    yield from ([peer] for peer in peers if peer in WITH_OWN_JOB)


def trampoline_launcher() -> pathlib.Path | None:
    """That of the MPI for which MPIwrapper was built. It is installed beside the library."""
    library = os.environ.get("MPITRAMPOLINE_LIB")
    return pathlib.Path(library).parents[1] / "bin/mpiwrapperexec" if library else None


def on_one_host(ranks: int, peers: Sequence[str]) -> list[str]:
    if set(peers) <= {"torch", "Gloo"}:
        return [sys.executable, "-m", "jaxcoll", "run", "-np", str(ranks)]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        variables = {"JAXCOLL_COORDINATOR": f"127.0.0.1:{probe.getsockname()[1]}"}
    os.environ.setdefault("JAXCOLL_SECRET", os.urandom(16).hex())  # In place of a file in the home.
    if "MPICH" in peers:
        launcher = [str(MPICH / "bin/mpiexec.gforker")]
        variables |= {
            "MPI4PY_LIBMPI": str(MPICH / "lib/libmpi.so.12"),
            "MPIR_CVAR_CH4_CMA_ENABLE": "1",  # Single copies, which Open MPI makes by default.
            "UCX_TLS": "self,sm",
        }
    else:
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        mpirun = shutil.which("mpirun", path=path) or "mpirun"
        launcher = [mpirun, "--oversubscribe", "--bind-to", "none"]
        # XLA's threads need every core. Each MPI is bound for its own turns.
        # Open MPI 4, which MPIwrapper may use, takes those two options as variables.
        variables |= {
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
            "OMPI_MCA_hwloc_base_binding_policy": "none",
            "OMPI_MCA_rmaps_base_oversubscribe": "1",
        }
    if "XLA's MPI" in peers:
        launcher, unset = [str(trampoline_launcher())], []
    else:
        unset = ["-u", "MPITRAMPOLINE_LIB"]  # jaxlib would load that MPI beside the peer's.
    return ["env", *unset, *map("=".join, variables.items()), *launcher, "-n", str(ranks)]
