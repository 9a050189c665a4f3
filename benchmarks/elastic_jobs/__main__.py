"""Times an elastic job: its recovery from a kill, its cost without faults, and a newcomer's state.

Each worker has a host of benchmarks/cluster.py to itself, so this needs root.

python benchmarks/elastic_jobs
python benchmarks/elastic_jobs --torchft ENV/bin/python    # ENV has requirements.txt
"""

import argparse
import itertools
import pathlib
import signal
import statistics
import sys
import time

sys.path.append(str(pathlib.Path(__file__).parents[1]))

import cluster
from workers import Job, Library

MIB = 1 << 20
_SLICE_SECONDS = 0.8  # Well within the silence after which a worker is dropped.


def recovery(library: Library, options: argparse.Namespace) -> str:
    """From SIGKILL until every survivor has finished a step without the dead worker."""
    size, times = options.kills + 2, []
    with cluster.Cluster([size]) as hosts, Job(library, hosts, size, "idle", 1) as job:
        alive = [job.start() for _ in range(size)]
        for kill in range(options.kills):
            job.wait_for(alive, size=len(alive), steps=20)
            victim = alive.pop(-(kill % 2))  # Rank 0 and the last rank in turn.
            killed = time.monotonic()
            victim.process.kill()
            job.wait_for(alive, size=len(alive))
            times.append(max(each.first(len(alive), killed) for each in alive) - killed)
    return f"{statistics.median(times):.2f} s (longest {max(times):.2f} s)"


def overhead(library: Library, options: argparse.Namespace) -> str:
    """A fixed job and an elastic one take turns on the same cores."""
    with (
        cluster.Cluster([2]) as hosts,
        Job(library, hosts, 2, "train", options.batch, elastic=False) as fixed,
        Job(library, hosts, 2, "train", options.batch) as elastic,
    ):
        for job in (fixed, elastic):
            job.wait_for([job.start(pin=True) for _ in range(2)], size=2, steps=10)
            job.signal(signal.SIGSTOP)
        turns: dict[Job, list[float]] = {fixed: [], elastic: []}
        for job in [elastic, fixed] * options.turns:
            resumed = time.monotonic()
            job.signal(signal.SIGCONT)
            time.sleep(_SLICE_SECONDS)
            job.signal(signal.SIGSTOP)
            ends = [end for end, size in job.workers[0].steps() if end > resumed and size == 2][2:]
            turns[job].append(statistics.median(b - a for a, b in itertools.pairwise(ends)))
    # Between neighbouring turns, so that a slow spell of the machine cancels.
    extra = [after / before - 1 for before, after in zip(*turns.values(), strict=True)]
    low, middle, high = statistics.quantiles(extra)
    step = statistics.median(turns[fixed]) * 1e3
    return f"{middle:+.1%} of {step:.1f} ms (quartiles {low:+.1%} and {high:+.1%})"


def newcomer(library: Library, options: argparse.Namespace) -> str:
    """From the last step without the newcomer to the first with it."""
    with (
        cluster.Cluster([2], f"{options.rate}mbit") as hosts,
        Job(library, hosts, 1, "idle", options.state) as job,
    ):
        job.wait_for([job.start()], size=1, steps=5)
        job.start()
        job.wait_for(job.workers, size=2)
        joined = max(each.first(2, 0) for each in job.workers)
        # torchft's newcomer is a member from the step after the one in which it gets the state.
        ends = [end for end, _ in job.workers[0].steps() if end <= joined]
        seconds = max(later - end for end, later in itertools.pairwise([*ends[4:], joined]))
    share = options.state * MIB * 8 / seconds / (options.rate * 1e6)
    return f"{seconds:.2f} s ({share:.0%} of the link)"


def main() -> None:
    cases = {case.__name__: case for case in (recovery, overhead, newcomer)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--torchft", metavar="PYTHON", help="also time torchft over Gloo")
    parser.add_argument("--only", choices=cases, action="append", help="may be repeated")
    parser.add_argument("--kills", type=int, default=3)
    parser.add_argument("--batch", type=int, default=256, help="sets the length of a step")
    parser.add_argument("--turns", type=int, default=25, help="of the fixed and the elastic job")
    parser.add_argument("--state", type=int, default=500, help="the newcomer's, in MiB")
    parser.add_argument("--rate", type=int, default=1000, help="of its link, in Mbit/s")
    options = parser.parse_args()
    if reason := cluster.obstacle():
        parser.error(reason)
    signal.signal(
        signal.SIGTERM, signal.default_int_handler
    )  # The workers never end by themselves.
    libraries = [Library("jaxcoll", sys.executable)]
    libraries += [Library("torchft", options.torchft)] if options.torchft else []
    for name, library in itertools.product(options.only or cases, libraries):
        print(f"{name:10}{library.name:9}{cases[name](library, options)}", flush=True)


if __name__ == "__main__":
    main()
