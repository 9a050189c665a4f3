"""One row of a table: a collective of one size, checked and timed beside its lax equivalent."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, PartitionSpec

import jaxcoll
from jaxcoll._src.cli.bench import timing
from jaxcoll._src.cli.bench.cases import AXIS, Case


@dataclasses.dataclass(frozen=True)
class Setup:
    case: Case
    dtype: Any
    compression: str | None
    per_dispatch: bool
    trials: int

    @functools.cached_property
    def mesh(self) -> Mesh:
        """For a call between processes, the reference runs on the first device of each."""
        if not self.case.between_processes:
            return jaxcoll.mesh()
        firsts = [jax.local_devices(rank)[0] for rank in range(jaxcoll.size())]
        return Mesh(np.array(firsts), (AXIS,))

    @property
    def is_eager(self) -> bool:
        """The xla engine has no process mode under `jit`."""
        return self.case.between_processes and jaxcoll.engine() == "xla"


@dataclasses.dataclass(frozen=True)
class Measurement:
    bytes: int
    ours: float  # Median seconds for each call.
    reference: float
    exact: float | None  # Ours with no codec, if it had one.
    # The elements of our result that differ from the reference's, on all participants. With a
    # codec, the root mean square of the difference, over that of the reference.
    error: float


def measure(setup: Setup, size: int) -> Measurement:
    case, mesh = setup.case, setup.mesh
    count = max(size // setup.dtype.itemsize // mesh.size, 1) * mesh.size
    length = count // mesh.size if case.gathers else count
    x = timing.make_input(mesh, length, setup.dtype, gaussian=setup.compression is not None)

    def on_mesh(call: Callable[[Any], Any]) -> timing.Runner:
        if setup.per_dispatch or setup.is_eager:
            return timing.dispatched(timing.on_mesh(mesh, call), x)
        return timing.looped(mesh, call, x)

    error: Any
    if case.between_processes:
        own = x.addressable_data(0)
        error = _count_wrong_between_processes(setup, x)
        if setup.per_dispatch or setup.is_eager:
            runners = [timing.dispatched(case.ours if setup.is_eager else jax.jit(case.ours), own)]
        else:
            runners = [timing.looped(None, case.ours, own)]
    else:
        options = {"compression": setup.compression} if setup.compression else {}
        ours = functools.partial(case.ours, **options)
        compare = _relative_error if setup.compression else _count_wrong
        error = timing.on_mesh(
            mesh, lambda x: compare(ours(x), case.reference(x)), PartitionSpec()
        )(x)
        runners = [on_mesh(call) for call in (ours, case.ours)[: 2 if setup.compression else 1]]
    first, *exact, reference = timing.time_interleaved(
        [*runners, on_mesh(case.reference)], setup.trials
    )
    size = count * setup.dtype.itemsize
    return Measurement(size, first, reference, exact[0] if exact else None, float(error))


def _count_wrong(found: Any, expected: Any) -> Any:
    return lax.psum((found != expected).sum(), AXIS)


def _relative_error(found: Any, expected: Any) -> Any:
    found, expected = found.astype(np.float32), expected.astype(np.float32)
    error, norm = lax.psum((jnp.square(found - expected).sum(), jnp.square(expected).sum()), AXIS)
    return jnp.sqrt(error / norm)


def _count_wrong_between_processes(setup: Setup, x: jax.Array) -> Any:
    found = np.asarray(setup.case.ours(x.addressable_data(0)))
    expected = np.asarray(timing.on_mesh(setup.mesh, setup.case.reference)(x).addressable_data(0))
    has_result = jaxcoll.rank() == 0 or not setup.case.only_root
    return jaxcoll.allreduce(np.int32((found != expected).sum() if has_result else 0))
