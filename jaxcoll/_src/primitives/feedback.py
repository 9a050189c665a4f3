"""An allreduce with error feedback as one primitive. See backends/xla/lax_feedback.py.

Its derivatives and batches are those of the plain allreduce with arithmetic around it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching

from jaxcoll._src.backends.xla import lax_compressed, lax_feedback
from jaxcoll._src.compat import tracing
from jaxcoll._src.core.call_spec import CallSpec, Collective, Leaves
from jaxcoll._src.lowering import dispatch, hierarchical
from jaxcoll._src.primitives import collectives, eager, rules


def allreduce(operands: Leaves, spec: CallSpec) -> Leaves:
    leaves, carried, scale = lax_feedback.split(operands, spec)
    leaves = [tracing.vary(leaf, spec.who.axes or ()) for leaf in leaves]
    for i, old in carried.items():  # Their sum would vary over all that any of them does.
        axes = [axis for x in (leaves[i], old, scale) for axis in tracing.varying_axes(x)]
        axes = list(tracing.in_mesh_order(set(axes)))
        leaves[i], carried[i] = tracing.vary(leaves[i], axes), tracing.vary(old, axes)
    return _primitive.bind(*leaves, *carried.values(), scale, spec=spec)


def _unfused(spec: CallSpec, *operands: Any) -> Leaves:
    count = functools.cache(lambda: collectives.count_members(spec.who))
    return lax_feedback.allreduce(collectives.allreduce, operands, spec, count)


def _run_hierarchical(operands: Leaves, spec: CallSpec, levels: hierarchical.Levels) -> Leaves:
    reduce = functools.partial(collectives.run_hierarchical, "allreduce", levels=levels)
    return lax_feedback.allreduce(reduce, operands, spec)


def _result_types(*avals: Any, spec: CallSpec) -> tuple[list[Any], set[Any]]:
    leaves, carried, scale = lax_feedback.split(avals, spec)
    sums, effects = rules.result_types(_COLLECTIVE, *leaves, spec=spec.exact())
    varying = frozenset().union(*(sums[i].mat.varying for i in carried))
    overflowed = scale.update(manual_axis_type=scale.mat.update(varying=varying))
    residuals = list(carried.values())
    return lax_feedback.Results(sums, residuals, overflowed, residuals).flat(), effects


def _jvp(primals: Leaves, tangents: Leaves, spec: CallSpec) -> tuple[Leaves, Leaves]:
    tangents = [ad.instantiate_zeros(tangent) for tangent in tangents]
    return jax.jvp(functools.partial(_unfused, spec), list(primals), tangents)


def _batch(
    _: Any, operands: Leaves, dims: Sequence[int | None], spec: CallSpec
) -> tuple[Leaves, list[int]]:
    results = jax.vmap(functools.partial(_unfused, spec), tuple(dims))(*operands)
    return results, [0] * len(results)


_COLLECTIVE = Collective(
    "allreduce",
    reduces=True,
    any_size=True,
    has_feedback=True,
    lax_equivalent=functools.partial(lax_feedback.allreduce, lax_compressed.allreduce),
    transpose=collectives.transpose_allreduce,
    hierarchical=_run_hierarchical,
)

_primitive = core.Primitive("jaxcoll_allreduce_with_feedback")
_primitive.multiple_results = True
_primitive.def_impl(functools.partial(eager.run, _primitive, _COLLECTIVE))
_primitive.def_effectful_abstract_eval(_result_types)
ad.primitive_jvps[_primitive] = _jvp
batching.fancy_primitive_batchers[_primitive] = _batch
dispatch.register(_primitive, _COLLECTIVE)
