"""Named axes, and the types that say over which a value varies."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import jax
from jax._src import config, core, dispatch, mesh, sharding_impls
from jax._src.interpreters import batching
from jax._src.lax import lax
from jax.interpreters import partial_eval

NamedAxisEffect = core.NamedAxisEffect
abstract_token = core.abstract_token
apply_primitive = dispatch.apply_primitive
is_eager = core.trace_state_clean


def bound_axes() -> dict[Hashable, int]:
    """The size of each axis that an enclosing shard_map, pmap or vmap has named."""
    return dict(core.get_axis_env().axis_sizes)


def mesh_axes() -> tuple[Hashable, ...]:
    """The bound axes that run over devices."""
    return tuple(jax.sharding.get_abstract_mesh().manual_axes)


def in_mesh_order(axes: Iterable[Hashable]) -> tuple[Hashable, ...]:
    return tuple(sorted(axes, key=jax.sharding.get_abstract_mesh().axis_names.index))


def checks_vma() -> bool:
    return config._check_vma.value


def heeds_gather_types() -> bool:
    """Whether `lax.all_gather` heeds its argument `to`, which decides its transpose."""
    return checks_vma() or jax.__version_info__ < (0, 12)


def without_vma_checks() -> contextlib.AbstractContextManager[Any]:
    return config._check_vma(False)


def shaped(value: Any) -> Any:
    """Has the `shape` and `dtype` of `jax.typeof(value)`, which is slow for an array."""
    return value if isinstance(value, jax.Array) else jax.typeof(value)


def varying_axes(value: Any) -> frozenset[Hashable]:
    return jax.typeof(value).mat.varying


def unreduced_axes(value: Any) -> frozenset[Hashable]:
    return jax.typeof(value).mat.unreduced


def reduced_axes(value: Any) -> frozenset[Hashable]:
    return jax.typeof(value).mat.reduced


def vary(value: Any, axes: Iterable[Hashable]) -> Any:
    """Marks `value` as varying over those of `axes` that run over devices."""
    if checks_vma():
        missing = [axis for axis in axes if axis in mesh_axes() and axis not in varying_axes(value)]
        reduced = reduced_axes(value)
        value = jax.lax.pcast(value, tuple(a for a in missing if a in reduced), to="varying")
        value = jax.lax.pcast(value, tuple(a for a in missing if a not in reduced), to="varying")
    return value


def invariant_over(aval: Any, axes: Iterable[Hashable]) -> Any:
    return aval.update(manual_axis_type=aval.mat.update(varying=aval.mat.varying - set(axes)))


def without_manual_axes(aval: Any) -> Any:
    """Neither varying, unreduced nor reduced over any axis."""
    return aval.update(manual_axis_type=type(aval.mat)())


def unsharded(aval: Any) -> Any:
    """Without the explicit axes that it is split over."""
    return aval.update(sharding=aval.sharding.update(spec=jax.sharding.PartitionSpec()))


def weakly_typed(array: jax.Array) -> jax.Array:
    """With the type of a Python number, which yields to that of the other operand."""
    return lax._convert_element_type(array, array.dtype, weak_type=True)


@contextlib.contextmanager
def outside_mesh() -> Iterator[None]:
    """Suspends `jax.set_mesh`, under which every new array would span the mesh."""
    with (
        sharding_impls._internal_use_concrete_mesh(mesh.empty_concrete_mesh),
        jax.sharding.use_abstract_mesh(mesh.empty_abstract_mesh),
    ):
        yield


def batch(function: Callable[..., Any], operands: Any, dims: Any, axis_data: Any) -> Any:
    """As a batching rule: the results, and the batch's axis in each, or None where it has none."""
    vmap: Any = jax.vmap
    mapped = vmap(function, tuple(dims), batching.infer, spmd_axis_name=axis_data.spmd_name)
    return mapped(*operands)


def register_dce_rule(primitive: Any, rule: Callable[[list[bool], Any], Any]) -> None:
    """`rule` takes which results are used, and the equation. JAX 0.12 passes more between them."""
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


def pass_unreduced_through(primitive: Any) -> None:
    """Lets `primitive` take values that are unreduced over the axes that it does not use.

    JAX 0.12 rewrites such values as varying ones before lowering, and asks each primitive how.
    """

    def is_rewritten(aval: Any) -> bool:
        return aval.is_high and not aval.sharding.spec.unreduced

    def to_lojax(*values: Any, **params: Any) -> list[Any]:
        avals = list(map(jax.typeof, values))
        lowered = [aval.lower_val(value)[0] for aval, value in zip(avals, values, strict=True)]
        result_avals, _ = primitive.abstract_eval(*avals, **params)
        results = primitive.bind(*lowered, **params)
        return [aval.raise_val(x) for aval, x in zip(result_avals, results, strict=True)]

    primitive.is_high = lambda *avals, **params: any(map(is_rewritten, avals))
    primitive.to_lojax = to_lojax
