"""Makes a JAX primitive of a Collective, with rules for every transformation."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching

from jaxcoll._src.base.errors import UsageError
from jaxcoll._src.compat import compilation, effects, fast_dispatch, loops, tracing
from jaxcoll._src.core.call_spec import CallSpec, Collective, Leaves
from jaxcoll._src.lowering import dispatch, in_place, linking
from jaxcoll._src.primitives import eager

Apply = Callable[[Leaves, CallSpec], Leaves]

compilation.before_compiling(in_place.alias_dead_operands)  # This one runs second.
compilation.before_compiling(linking.link)
loops.mend_batched_while()
fast_dispatch.install()


def define(collective: Collective) -> Apply:
    """Returns the function that applies the collective to a list of arrays, in one equation."""
    primitive = core.Primitive(f"jaxcoll_{collective.name}")
    primitive.multiple_results = True

    def apply(leaves: Leaves, spec: CallSpec) -> Leaves:
        if not leaves:
            return []
        if not collective.any_size:
            spec = dataclasses.replace(spec, who=spec.who.as_now())
        varying = [tracing.vary(leaf, spec.who.axes or ()) for leaf in leaves]
        return primitive.bind(*varying, spec=spec)

    primitive.def_impl(functools.partial(eager.run, primitive, collective))
    primitive.def_effectful_abstract_eval(functools.partial(result_types, collective))
    ad.primitive_jvps[primitive] = functools.partial(_jvp, primitive, collective)
    ad.primitive_transposes[primitive] = functools.partial(_transpose, collective)
    batching.fancy_primitive_batchers[primitive] = functools.partial(_batch, primitive, collective)
    tracing.register_dce_rule(primitive, functools.partial(_drop_unused_leaves, collective))
    tracing.pass_unreduced_through(primitive)
    dispatch.register(primitive, collective)
    return apply


def result_types(collective: Collective, *avals: Any, spec: CallSpec) -> tuple[list[Any], set[Any]]:
    who = spec.who

    def result_type(aval: Any) -> Any:
        if collective.stacked_input:
            aval = core.mapped_aval(aval.shape[0], 0, aval)
        if collective.stacks_output(spec):
            aval = core.unmapped_aval(who.group_size if collective.has_output(spec) else 0, 0, aval)
        if spec.rows:
            aval = aval.update(shape=(spec.rows[1], *aval.shape[1:]))
        return tracing.invariant_over(aval, who.axes or ()) if spec.invariant else aval

    its_effects: set[Any] = set(
        effects.PROCESS_EFFECTS if who.axes is None else map(tracing.NamedAxisEffect, who.axes)
    )
    if spec.has_side_effect:
        its_effects.add(effects.Communication())
    residuals = [
        avals[i].update(dtype=jnp.dtype("float32"), weak_type=False) for i in spec.with_residuals()
    ]
    return [result_type(aval) for aval in collective.split(avals)[0]] + residuals, its_effects


def _on_some(
    function: Apply, leaves: Leaves, chosen: Sequence[int], steering: Leaves, spec: CallSpec
) -> dict[int, Any]:
    if not chosen:
        return {}
    results = function([*(leaves[i] for i in chosen), *steering], spec.select(chosen))
    return dict(zip(chosen, results, strict=True))


def _jvp(
    primitive: core.Primitive,
    collective: Collective,
    primals: Leaves,
    tangents: Leaves,
    spec: CallSpec,
) -> tuple[Leaves, Leaves]:
    moving = [i for i, tangent in enumerate(tangents) if carries_derivative(tangent)]
    if moving and spec.op not in ("sum", "mean"):
        raise UsageError(
            f"{collective.name} with op={spec.op!r} has no derivative; only 'sum' and 'mean' have. "
            "Pass its input through jax.lax.stop_gradient."
        )
    results = primitive.bind(*primals, spec=spec)
    steering = collective.split(primals)[1]
    moved = _on_some(
        lambda some, spec: primitive.bind(*some, spec=spec),
        tangents,
        moving,
        steering,
        spec.derivative("tangent"),
    )
    return results, [
        moved[i] if i in moved else ad.Zero(jax.typeof(result).to_tangent_aval())
        for i, result in enumerate(results)
    ]


def carries_derivative(tangent: Any) -> bool:
    return type(tangent) is not ad.Zero and jax.typeof(tangent).dtype != jax.dtypes.float0


def _transpose(collective: Collective, cotangents: Leaves, *inputs: Any, spec: CallSpec) -> Leaves:
    linear = [i for i, each in enumerate(inputs) if ad.is_undefined_primal(each)]
    if spec.who.axes is None:
        # What one process ignores, another may use, and all must still make the same call.
        cotangents = [ad.instantiate_zeros(cotangent) for cotangent in cotangents]
    used = [i for i in linear if type(cotangents[i]) is not ad.Zero]
    steering, spec = collective.split(inputs)[1], spec.derivative("gradient")
    results = _on_some(collective.transpose, cotangents, used, steering, spec)
    return [results.get(i) for i in range(len(inputs))]


def _batch(
    primitive: core.Primitive,
    collective: Collective,
    axis_data: Any,
    leaves: Leaves,
    dims: Sequence[int | None],
    spec: CallSpec,
) -> tuple[Leaves, list[int | None]]:
    """A batch is only a larger block. A call on the vmap's own axis never gets here."""
    if any(dim is not None for dim in collective.split(dims)[1]):
        return batch_one_by_one(primitive, leaves, dims, spec)
    leaves, dims = list(leaves), list(collective.split(dims)[0])
    for i, dim in enumerate(dims):
        if dim is not None and spec.encodings and spec.encodings[i]:  # Its rows must lie whole.
            dims[i] = first_free = int(collective.stacked_input or bool(spec.rows))
            leaves[i] = jnp.moveaxis(leaves[i], dim, first_free)
        elif dim is not None and collective.only_root == "input":
            # The root's stack and the others' blocks come by different ways, so their axes differ.
            leaves[i], dims[i] = jnp.moveaxis(leaves[i], dim, 1), 1
        elif dim == 0 and (collective.stacked_input or spec.rows):
            leaves[i], dims[i] = jnp.moveaxis(leaves[i], 0, 1), 1
    spec = dataclasses.replace(spec, call=spec.call.batched(tuple(dims)))
    dims += [dims[i] for i in spec.with_residuals()]
    shift = collective.stacks_output(spec) - collective.stacked_input
    return primitive.bind(*leaves, spec=spec), [dim if dim is None else dim + shift for dim in dims]


def batch_one_by_one(
    primitive: core.Primitive, operands: Leaves, dims: Sequence[int | None], spec: Any
) -> tuple[Leaves, list[int | None]]:
    """Each element of the batch has lengths or peers of its own, so each takes a call."""
    batches = {i: jnp.moveaxis(operands[i], d, 0) for i, d in enumerate(dims) if d is not None}

    def one(elements: dict[int, Any]) -> Leaves:
        return primitive.bind(*(elements.get(i, x) for i, x in enumerate(operands)), spec=spec)

    results = jax.lax.map(one, batches)
    return results, [0] * len(results)


def _drop_unused_leaves(
    collective: Collective, used: list[bool], equation: Any
) -> tuple[list[bool], Any]:
    spec = equation.params["spec"]
    # In process mode, another process may use what this one does not.
    if spec.who.axes is None or spec.has_side_effect:
        return [True] * len(equation.invars), equation
    leaves, steering = collective.split(equation.invars)
    owners = [*range(len(leaves)), *spec.with_residuals()]  # The leaf of each result.
    needed = {i for i, is_used in zip(owners, used, strict=True) if is_used}
    if not needed:
        return [False] * len(equation.invars), None
    kept = sorted(needed)
    return [i in needed or i >= len(leaves) for i in range(len(equation.invars))], equation.replace(
        invars=[*(leaves[i] for i in kept), *steering],
        outvars=[var for i, var in zip(owners, equation.outvars, strict=True) if i in needed],
        params={"spec": spec.select(kept)},
    )
