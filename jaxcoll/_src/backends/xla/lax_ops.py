"""The `xla` engine: each collective in terms of jax.lax, on named axes."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcoll._src.core import dtypes
from jaxcoll._src.core.call_spec import NO_SOURCE, CallSpec, Leaves
from jaxcoll._src.core.participants import Participants


def widen(x: Any) -> Any:
    """Floats narrower than float32 as float32."""
    dtype = jnp.result_type(x)
    narrow = jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits < 32
    return lax.convert_element_type(x, jnp.float32) if narrow else x


def like(result: Any, x: Any) -> Any:
    dtype = jnp.result_type(x)
    return result if jnp.result_type(result) == dtype else lax.convert_element_type(result, dtype)


def divide(x: Any, count: Any) -> Any:
    wide = widen(x)
    return like(wide / (count if isinstance(count, int) else like(count, wide)), x)


def allreduce(leaves: Leaves, spec: CallSpec) -> Leaves:
    return [_REDUCERS[spec.op](leaf, spec.who) for leaf in leaves]


def allgather(leaves: Leaves, spec: CallSpec) -> Leaves:
    who = spec.who
    return [lax.all_gather(leaf, who.axes, axis_index_groups=who.groups) for leaf in leaves]


def reduce_scatter(leaves: Leaves, spec: CallSpec) -> Leaves:
    who = spec.who

    def scatter(x: Any) -> Any:
        return lax.psum_scatter(x, who.axes, axis_index_groups=who.groups)

    if spec.op == "sum":
        return [scatter(leaf) for leaf in leaves]
    if spec.op == "mean":
        return [like(divide(scatter(widen(leaf)), who.group_size), leaf) for leaf in leaves]
    index = who.index_in_group()
    return [lax.dynamic_index_in_dim(x, index, keepdims=False) for x in allreduce(leaves, spec)]


def alltoall(leaves: Leaves, spec: CallSpec) -> Leaves:
    who = spec.who
    return [lax.all_to_all(leaf, who.axes, 0, 0, axis_index_groups=who.groups) for leaf in leaves]


def broadcast(leaves: Leaves, spec: CallSpec) -> Leaves:
    """A sum of the root's bits and zeros, which keeps even the sign of a zero."""
    who = spec.who

    def from_root(x: Any) -> Any:
        if jnp.issubdtype(x.dtype, jnp.complexfloating):
            return lax.complex(from_root(x.real), from_root(x.imag))
        cast = lax.convert_element_type if x.dtype == jnp.bool_ else lax.bitcast_convert_type
        bits = cast(x, np.dtype(f"u{x.dtype.itemsize}"))
        return cast(_sum(only_at_root(bits, spec), who), x.dtype)

    return dtypes.carry(lambda some: list(map(from_root, some)), leaves, reduces=False)


def only_at_root(x: Any, spec: CallSpec) -> Any:
    return jnp.where(spec.who.index_in_group() == spec.sources[0], x, jnp.zeros_like(x))


def ppermute(leaves: Leaves, spec: CallSpec) -> Leaves:
    perm = [
        (group[source], group[target])
        for group in spec.who.partition
        for target, source in enumerate(spec.sources)
        if source != NO_SOURCE
    ]
    return [lax.ppermute(x, spec.who.axes, perm) if perm else jnp.zeros_like(x) for x in leaves]


def own_group_mask(who: Participants) -> Any:
    """For each participant, whether it is in this one's group."""
    numbers = who.group_numbers()
    return jnp.asarray(numbers) == who.look_up(numbers)


def _sum(x: Any, who: Participants) -> Any:
    return lax.psum(x, who.axes, axis_index_groups=who.groups)


def _mean(x: Any, who: Participants) -> Any:
    return like(divide(_sum(widen(x), who), who.own_group_size()), x)


def _extreme(reducer: Any, x: Any, who: Participants) -> Any:
    result = reducer(x, who.axes, axis_index_groups=who.groups)
    if not jnp.issubdtype(jnp.result_type(x), jnp.floating):
        return result
    # Whether XLA's collectives keep a NaN depends on the back end and on which rank has it.
    has_nan = lax.pmax(jnp.isnan(x).astype(jnp.uint8), who.axes, axis_index_groups=who.groups)
    return lax.select(has_nan > 0, lax.full_like(result, np.nan), result)


def _gather_and_reduce(reducer: Any, x: Any, who: Participants) -> Any:
    """For the reductions that lax has only within an array."""
    if who.is_even:
        terms = lax.all_gather(widen(x), who.axes, axis_index_groups=who.groups)
    else:  # lax gathers only within groups of one size.
        terms = lax.all_gather(widen(x), who.axes)
        mine = own_group_mask(who).reshape(-1, *[1] * jnp.ndim(x))
        identity = reducer(np.zeros(0, terms.dtype), (0,))
        terms = jnp.where(mine, terms, identity)
    return like(reducer(terms, (0,)), x)


_REDUCERS: dict[str, Callable[[Any, Participants], Any]] = {
    "sum": _sum,
    "mean": _mean,
    "min": lambda x, who: _extreme(lax.pmin, x, who),
    "max": lambda x, who: _extreme(lax.pmax, x, who),
    "prod": functools.partial(_gather_and_reduce, lax.reduce_prod),
    "and": functools.partial(_gather_and_reduce, lax.reduce_and),
    "or": functools.partial(_gather_and_reduce, lax.reduce_or),
    "xor": functools.partial(_gather_and_reduce, lax.reduce_xor),
}
