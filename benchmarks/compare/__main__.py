"""Measures jaxcoll in turns with its peers, checks every result, and saves JSON and plots.

make benchmark    # installs the peers, and runs all of this
make benchmark ARGS=--quick    # every collective against the strongest peer, in three minutes
python benchmarks/compare collectives --ranks 2 --collective allreduce --sizes 1K,1M

Gloo and XLA's MPI are jax.lax's two back ends. The second is measured if MPITRAMPOLINE_LIB names an
installed libmpiwrapper.so.
"""

import argparse
import importlib.metadata
import importlib.util
import itertools
import json
import os
import pathlib
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import job
import launch
import plot
import table

HERE = pathlib.Path(__file__).resolve().parent
PARTS = ("collectives", "trees", "messages", "training")
PACKAGES = {"mpi4jax": "mpi4jax", "torch": "torch", "Open MPI": "mpi4py", "MPICH": "mpi4py"}
LINKS = ("one host", "10gbit", "1gbit")
QUICK = {
    "parts": ["collectives"],
    "ranks": [2],
    "sizes": "1K,64K,1M,16M,128M",
    "styles": ["loop"],
    "trials": 3,
}
# With these, malloc keeps what is freed. Or XLA's loops and MPI's reductions would both spend much
# of a long call on page faults in their scratch memory. A dispatch is timed with those faults.
KEEP_MEMORY = ["MALLOC_ARENA_MAX=1", "MALLOC_MMAP_MAX_=0", f"MALLOC_TRIM_THRESHOLD_={1 << 40}"]
MAX_SECONDS = 6 * 3600  # For one job.


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("parts", nargs="*", default=PARTS, help=f"any of {', '.join(PARTS)} (all)")
    add("--quick", action="store_true", help="only the collectives, on two ranks, in short trials")
    peers = [peer for peer in job.PEERS if peer != "XLA's MPI" or launch.trampoline_launcher()]
    add("--peers", nargs="*", choices=job.PEERS, default=peers, help="(all)")
    add("--runs", type=int, default=1, help="of the collectives, each in new processes (1)")
    add("--styles", nargs="+", choices=job.STYLES, default=[], help="of the collectives (all)")
    add("--ranks", nargs="+", type=int, default=[2, 4, 8], help="of the collectives (2 4 8)")
    add("--collective", nargs="+", default=[], help="(all)")
    add("--sizes", default="4,64,1K,8K,64K,1M,16M,128M,1G", help="(%(default)s)")
    add("--tree", nargs="+", default=[], help="as in models.py (all)")
    add(
        "--link",
        nargs="+",
        default=LINKS,
        help="to train over: 'one host', or a rate (%(default)s)",
    )
    add("--steps", type=int, default=200, help="of training (%(default)s)")
    add("--trials", type=int, default=5, help="of which the median counts (%(default)s)")
    add("--out", type=pathlib.Path, default="build/benchmarks", help="(%(default)s)")
    if parser.parse_args().quick:
        parser.set_defaults(**QUICK, peers=[peer for peer in peers if peer != "torch"])
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}. Choose from {', '.join(PARTS)}.")
    missing = [package for package in packages(options) if not importlib.util.find_spec(package)]
    missing += ["MPICH"] * ("MPICH" in options.peers and not launch.MPICH.exists())
    if missing:
        parser.error(f"{missing[0]} is missing. Use `make benchmark`, or name fewer --peers.")
    wrapper = launch.trampoline_launcher()
    if "XLA's MPI" in options.peers and not (wrapper and wrapper.exists()):
        parser.error(
            "XLA's MPI needs MPIwrapper. Install it, and set MPITRAMPOLINE_LIB to its "
            "lib/libmpiwrapper.so, which has bin/mpiwrapperexec beside it."
        )
    return options


def packages(options: argparse.Namespace) -> list[str]:
    return [PACKAGES[peer] for peer in options.peers if peer in PACKAGES]


def jobs(options: argparse.Namespace) -> Iterator[tuple[int | str, list[str], str, list[str]]]:
    """Each job's ranks or link, peers, script and arguments."""

    def given(name: str) -> list[str]:
        return [f"--{name}", *values] if (values := getattr(options, name)) else []

    trials, by_job = f"--trials={options.trials}", list(launch.split(options.peers))
    if "collectives" in options.parts:
        common = [trials, *given("collective"), *given("styles"), f"--sizes={options.sizes}"]
        common += ["--quick"] * options.quick
        in_first = ["--floor"] if options.quick else ["--floor", "--process-mode"]
        for run, ranks, peers in itertools.product(range(options.runs), options.ranks, by_job):
            arguments = [*common, f"--run={run + 1}", *(in_first if peers is by_job[0] else [])]
            yield ranks, peers, "collectives.py", arguments
    if "trees" in options.parts:
        for peers in (each for each in by_job if each != ["XLA's MPI"]):
            yield 2, peers, "trees.py", [trials, *given("tree")]
    if "messages" in options.parts:
        yield 2, by_job[0], "messages.py", [trials]
    if "training" in options.parts:
        for link in options.link:
            arguments = [f"--link={link}", f"--steps={options.steps}"]
            yield 2 if link == "one host" else link, [], "training.py", arguments


def launcher(ranks_or_link: int | str, peers: list[str]) -> list[str]:
    if isinstance(ranks_or_link, int):
        return launch.on_one_host(ranks_or_link, peers)
    return [sys.executable, str(HERE.parent / "cluster.py"), f"--rate={ranks_or_link}", "--"]


def describe_machine(options: argparse.Namespace) -> dict[str, Any]:
    names = re.findall(r"model name\s*: (.*)", pathlib.Path("/proc/cpuinfo").read_text())
    wanted = {"jax", "jaxlib", "openmpi", "mpich", *packages(options)}
    beside = map(str, launch.MPICH.glob("lib/python*/site-packages"))
    found = importlib.metadata.distributions(path=[*sys.path, *beside])
    installed = {each.name: each.version for each in found}
    return {
        "processor": names[0] if names else os.uname().machine,
        "cores": len(os.sched_getaffinity(0)),
        "versions": {name: installed[name] for name in sorted(wanted & set(installed))},
        "arguments": sys.argv[1:],
    }


def main() -> int:
    options = parse_options()
    options.out.mkdir(parents=True, exist_ok=True)
    failed, planned = False, list(jobs(options))
    with tempfile.NamedTemporaryFile("r") as lines:
        try:
            for number, (where, peers, script, arguments) in enumerate(planned, 1):
                print(f"Job {number} of {len(planned)}:", ", ".join([script, *peers]), flush=True)
                command = [*launcher(where, peers), sys.executable, str(HERE / script), *arguments]
                command += [f"--rows={lines.name}", "--peers", *peers]
                if options.styles == ["loop"] and script == "collectives.py":
                    command = ["env", *KEEP_MEMORY, *command]
                failed |= subprocess.call(command, timeout=MAX_SECONDS) != 0
        finally:  # An interrupted run keeps what it has measured.
            rows = [json.loads(line) for line in lines]
            results = {**describe_machine(options), "rows": rows}
            (options.out / "results.json").write_text(json.dumps(results, indent=1))
    if summary := "\n".join(table.lines(rows)):
        print(summary)
        (options.out / "table.txt").write_text(summary + "\n")
    plot.plot_all(rows, options.out)
    print(f"{'Some jobs failed. The other' if failed else 'The'} results are in {options.out}")
    return int(failed)


sys.exit(main())
