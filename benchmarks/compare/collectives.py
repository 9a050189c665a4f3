"""Times each collective at each size, in turns with the peers and with its floor."""

import argparse
import functools
import itertools
import statistics
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import psutil

import floors
import jaxcoll
import job
import peers
from jaxcoll._src.cli.bench import timing
from jaxcoll._src.cli.bench.cases import CASES
from jaxcoll._src.cli.bench.command import parse_sizes

COPIES_IN_MEMORY = 16  # Of a message, on each rank: inputs, results, and the peers' scratch space.
QUICK_TRIAL_SECONDS = 0.015
ANY_STYLE = "any"  # Of what runs outside JAX.

# A rank's result, from everyone's inputs.
EXPECTED: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "allreduce": lambda x, rank: x.sum(0, np.int8),
    "allgather": lambda x, rank: x.ravel(),
    "reduce_scatter": lambda x, rank: x.reshape(len(x), len(x), -1)[:, rank].sum(0, np.int8),
    "alltoall": lambda x, rank: x.reshape(len(x), len(x), -1)[:, rank].ravel(),
    "broadcast": lambda x, rank: x[0],
    "ppermute": lambda x, rank: x[rank - 1],
}


class Contest:
    """One collective at one size. It checks each contender's result as it is added."""

    def __init__(self, name: str, count: int, styles: list[str]) -> None:
        length = count // jaxcoll.size() if CASES[name].gathers else count
        inputs = draw_inputs(count)[:, :length]
        self.twin = name.removesuffix("_ragged")  # Every row is in use.
        self.source = inputs[jaxcoll.rank()].astype(np.float32)
        self.expected = EXPECTED[self.twin](inputs, jaxcoll.rank())
        self.styles = styles
        self.runners: dict[tuple[str, str], timing.Runner] = {}

    def add_jitted(self, who: str, call: Callable[[Any], Any], on_mesh: bool) -> None:
        mesh = jaxcoll.mesh() if on_mesh else None

        def place() -> jax.Array:
            return jaxcoll.shard_batch(self.source, mesh) if mesh else jax.device_put(self.source)

        program = timing.on_mesh(mesh, call) if mesh else jax.jit(call)
        self.check(who, program(x := place()).addressable_data(0))
        if "loop" in self.styles:
            loop = timing.looped(mesh, call, place(), donate=True)
            is_mpi = who in ("mpi4jax", "XLA's MPI")
            self.runners["loop", who] = peers.on_own_core(loop, in_xla=True) if is_mpi else loop
        if "dispatch" in self.styles:
            self.runners["dispatch", who] = timing.dispatched(program, x)
        if "donated" in self.styles and who.startswith("jaxcoll") and self.keeps_shape():
            donating = jax.jit(program, donate_argnums=0)
            self.check(who, donating(place()).addressable_data(0))
            self.runners["donated", who] = timing.donated(donating, place())

    def add_on_buffers(self, chosen: list[str]) -> None:
        source = self.source.copy()
        for who, prepare in peers.on_buffers(self.twin, chosen).items():
            result = np.full(self.expected.shape, np.nan, np.float32)
            call = prepare(source, result)
            call()
            self.check(who, result)
            runner = peers.repeat(call)
            self.runners[ANY_STYLE, who] = runner if who == "torch" else peers.on_own_core(runner)

    def add_floor(self, name: str, size: int) -> None:
        x = functools.partial(jax.numpy.zeros, 1)
        if "loop" in self.styles:
            self.runners["loop", "empty call"] = timing.looped(None, floors.empty_call, x())
        if "dispatch" in self.styles:
            empty = timing.dispatched(jax.jit(floors.empty_call), x())
            self.runners["dispatch", "empty call"] = empty
            self.runners["dispatch", "fresh result"] = floors.into_fresh_result(name, size)
        self.runners |= {(ANY_STYLE, part): run for part, run in floors.runners(name, size).items()}

    def keeps_shape(self) -> bool:
        return bool(self.source.shape == self.expected.shape)

    def check(self, who: str, result: Any) -> None:
        job.check(who, np.array_equal(result, self.expected))


@functools.lru_cache(maxsize=1)
def draw_inputs(count: int) -> np.ndarray:
    """Everyone's. They are small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(0).integers(-2, 3, (jaxcoll.size(), count), np.int8)


def choose_peers(name: str, size: int, options: argparse.Namespace) -> list[str]:
    """Except for allreduce, a quick run leaves out those that take several times plain MPI's."""
    if not options.quick or name == "allreduce":
        return list(options.peers)
    slow = {"Gloo", "mpi4jax", "XLA's MPI"} if size > 16 << 20 else {"Gloo"}
    return [peer for peer in options.peers if peer not in slow]


def measure(name: str, size: int, options: argparse.Namespace, progress: str) -> None:
    case, ranks, chosen = CASES[name], jaxcoll.size(), choose_peers(name, size, options)
    if options.peers and not chosen:
        return
    count = max(size // 4, 1)
    if name not in ("allreduce", "broadcast", "ppermute"):
        count = max(count // ranks, 1) * ranks
    contest = Contest(name, count, options.styles)
    contest.add_jitted("jaxcoll", case.ours, on_mesh=True)
    if options.process_mode:
        in_process_mode = functools.partial(case.ours, axis=None)
        contest.add_jitted("jaxcoll, process mode", in_process_mode, on_mesh=False)
    for back_end in {"Gloo", "XLA's MPI"} & set(chosen):
        contest.add_jitted(back_end, case.reference, on_mesh=True)
    if "mpi4jax" in chosen and contest.twin in peers.mpi4jax():
        contest.add_jitted("mpi4jax", peers.mpi4jax()[contest.twin], on_mesh=False)
    contest.add_on_buffers(chosen)
    if options.floor and ranks == 2:
        contest.add_floor(name, 4 * count)

    runners = contest.runners
    seconds = QUICK_TRIAL_SECONDS if options.quick else timing.TRIAL_SECONDS
    times = timing.time_trials([*runners.values()], options.trials, seconds)
    for style in options.styles:
        # The peers gain nothing from a donated input.
        theirs = (ANY_STYLE, "dispatch" if style == "donated" else style)
        trials = {
            who: [1e6 * time for time in each]
            for (its, who), each in zip(runners, times, strict=True)
            if (its == style if who.startswith("jaxcoll") else its in theirs)
        }
        if "jaxcoll" in trials:
            medians = {who: statistics.median(each) for who, each in trials.items()}
            row = {"collective": name, "style": style, "bytes": 4 * count, "microseconds": medians}
            job.report(options, progress, {"trials": trials, "run": options.run}, **row)


def main() -> None:
    parser = job.make_parser(__doc__)
    add = parser.add_argument
    add("--collective", nargs="+", choices=CASES, default=list(CASES))
    add("--sizes", type=parse_sizes, required=True)
    add("--styles", nargs="+", choices=job.STYLES, default=list(job.STYLES))
    add("--quick", action="store_true", help="short trials, and fewer of the slow peers")
    add("--process-mode", action="store_true", help="time that too")
    add("--floor", action="store_true", help="time that too, with two ranks")
    add("--run", type=int, default=1, help="its number in the results")
    options = parser.parse_args()
    if "donated" in options.styles and "dispatch" not in options.styles:
        options.styles.append("dispatch")
    if "XLA's MPI" in options.peers:
        peers.start_xla_over_mpi()
    jaxcoll.init(intercept=False, compression="none")  # jax.lax stays XLA's own.
    memory = jaxcoll.broadcast_object(psutil.virtual_memory().available)
    cells = list(itertools.product(options.sizes, options.collective))
    for number, (size, name) in enumerate(cells, 1):
        progress = f"[{number}/{len(cells)}]"
        if size * COPIES_IN_MEMORY * jaxcoll.local_size() > memory:
            job.report(options, progress, collective=name, bytes=size, skipped="too little memory")
        else:
            measure(name, size, options, progress)


if __name__ == "__main__":
    main()
