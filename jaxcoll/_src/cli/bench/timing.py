"""Times calls in interleaved trials, so that noise affects them alike."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, PartitionSpec

import jaxcoll
from jaxcoll._src.cli.bench.cases import AXIS

BY_ROWS = PartitionSpec(AXIS)

TRIAL_SECONDS = 0.1
_MIN_CALLS = 20
_MAX_STRETCH = 10  # Calls that would stretch a trial more than this are made fewer times.

# Makes an even number of calls, and returns when they have finished.
Runner = Callable[[int], Any]


def make_input(mesh: Mesh, length: int, dtype: Any, *, gaussian: bool = False) -> jax.Array:
    """Unless `gaussian`, small whole numbers, whose sums are exact in any order."""
    random, count = np.random.default_rng(jaxcoll.rank()), length * len(mesh.local_devices)
    values: np.ndarray = (
        random.standard_normal(count, np.float32)
        if gaussian
        else random.integers(-2, 3, count, np.int8)
    )
    return jaxcoll.shard_batch(values.astype(dtype), mesh)


def on_mesh(mesh: Mesh, function: Any, out_specs: Any = BY_ROWS, in_specs: Any = BY_ROWS) -> Any:
    """Compiles `function` for each device's part."""
    return jax.jit(
        jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
    )


def looped(
    mesh: Mesh | None, call: Callable[[Any], Any], x: jax.Array, *, donate: bool = False
) -> Runner:
    """Makes the calls in one dispatch. With no mesh, they are in plain `jit`.

    With `donate` it takes `x` over, so that a dispatch does not begin with a copy of it.
    """

    def loop(x: Any, calls: Any) -> Any:
        # In each case, the other form of loop would have XLA copy the carry.
        if jax.eval_shape(call, x).shape == x.shape:
            return lax.fori_loop(0, calls // 2, lambda _, x: call(call(x)), x)
        return lax.fori_loop(0, calls, lambda _, x: x.at[0].set(call(x)[-1]), x)

    specs = (BY_ROWS, PartitionSpec())
    program = jax.jit(loop) if mesh is None else on_mesh(mesh, loop, in_specs=specs)
    if donate:
        program = jax.jit(program, donate_argnums=0)

    def run(calls: int) -> Any:
        nonlocal x
        result = program(x, np.int32(calls)).block_until_ready()
        x = result if donate else x
        return result

    return run


def donated(program: Callable[[Any], Any], x: jax.Array) -> Runner:
    """Makes each call in a dispatch of its own, on the result of the one before."""

    def run(calls: int) -> None:
        nonlocal x
        for _ in range(calls):
            x = program(x).block_until_ready()

    return run


def dispatched(program: Callable[[Any], Any], x: Any) -> Runner:
    wait = jax.block_until_ready if isinstance(x, list) else lambda y: y.block_until_ready()

    def run(calls: int) -> None:
        for _ in range(calls):
            wait(program(x))

    return run


def time_interleaved(runners: Sequence[Runner], trials: int) -> list[float]:
    """The median seconds that a call of each runner takes on the slowest process."""
    return list(map(statistics.median, time_trials(runners, trials, TRIAL_SECONDS)))


def time_trials(runners: Sequence[Runner], trials: int, seconds: float) -> list[Sequence[float]]:
    """For each runner, the seconds of a call in each trial. A trial lasts about `seconds`."""
    calls = [_calls_per_trial(runner, seconds) for runner in runners]

    def trial(runner: Runner, count: int) -> float:
        runner(2)  # Warm up: a hypervisor may have reclaimed idle pages.
        return _time(runner, count)

    times = [list(map(trial, runners, calls)) for _ in range(trials)]
    return list(zip(*times, strict=True))


def _calls_per_trial(runner: Runner, trial_seconds: float) -> int:
    runner(2)  # Compiles.
    calls = 2
    for _ in range(2):  # The first estimate is mostly dispatch.
        seconds = _time(runner, calls)
        minimum = min(_MIN_CALLS, _MAX_STRETCH * trial_seconds / seconds)
        calls = 2 * max(int(max(trial_seconds / seconds, minimum) / 2), 1)
        if calls < _MIN_CALLS:
            break
    return calls


def _time(runner: Runner, calls: int) -> float:
    jaxcoll.barrier()
    start = time.perf_counter()
    runner(calls)
    return float(jaxcoll.allreduce(time.perf_counter() - start, op="max")) / calls
