"""What a data-parallel training loop needs around the collectives."""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, overload

import jax

from jaxcoll._src.base.errors import UsageError
from jaxcoll._src.compat import tracing
from jaxcoll._src.compression import choice
from jaxcoll._src.compression.codec import Codec
from jaxcoll._src.core import user_call
from jaxcoll._src.core.call_spec import Leaves
from jaxcoll._src.core.participants import AxisName, Participants, resolve
from jaxcoll._src.core.process_group import Group
from jaxcoll._src.ops import models
from jaxcoll._src.ops.reduce import allreduce
from jaxcoll._src.ops.trees import Tree
from jaxcoll._src.training.sharded import (
    Placement,
    check_copies,
    placements,
    reduce_shards,
    refuse_unmarked_shards,
)

_CALLER = "value_and_grad"
_Rest = ParamSpec("_Rest")


@overload
def value_and_grad(
    fn: Callable[Concatenate[Tree, _Rest], Any],
    axis_name: AxisName = None,
    *,
    has_aux: bool = False,
    compression: Any = None,
    sharded: Any = None,
    group: Group | None = None,
    name: str | None = None,
) -> Callable[Concatenate[Tree, _Rest], tuple[Any, Tree]]: ...


@overload
def value_and_grad(
    fn: Callable[_Rest, Any],
    axis_name: AxisName = None,
    *,
    argnums: int | Sequence[int],
    has_aux: bool = False,
    compression: Any = None,
    sharded: Any = None,
    group: Group | None = None,
    name: str | None = None,
) -> Callable[_Rest, tuple[Any, Any]]: ...


def value_and_grad(
    fn: Callable[..., Any],
    axis_name: AxisName = None,
    *,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    compression: Any = None,
    sharded: Any = None,
    group: Group | None = None,
    name: str | None = None,
) -> Callable[..., tuple[Any, Any]]:
    """Like `jax.value_and_grad`, with the value and the gradients averaged over the participants.

    The gradient of a Flax NNX model is a `State` of its `Param`s, and what `fn` changes in a model,
    such as batch statistics and the counts of dropout keys, is kept, and local. The gradient of an
    Equinox model has None for all but its floating-point arrays.

    Args:
      fn: `fn(params, ...)` returns the loss on this participant's data.
      axis_name: As in `allreduce`.
      argnums: The position of `params` among the arguments, or a tuple of positions.
      has_aux: Whether `fn` returns `(loss, aux)`. `aux` stays local.
      compression: As in `allreduce`, for the gradients only. There is no state here, so a codec
        that needs error feedback is refused: use `jaxcoll.optax.allreduce_gradients` for those.
      sharded: Marks the parameters of which each participant has a different part, such as
        experts. It is a prefix of `params`, or a function of a leaf's key path and shape, that
        gives True for a shard, False for a copy, or a PartitionSpec. A shard gets its own gradient
        of the mean loss, uncompressed. An unmarked leaf that differs between the participants is
        an error.
      group: As in `allreduce`.
      name: As in `allreduce`. Without it, the line that counts is the one that calls the result.
    """

    @functools.wraps(fn)
    def averaged(*args: Any, **kwargs: Any) -> Any:
        who = resolve(_CALLER, axis_name, group=group)
        parts, call = _bind(fn, argnums, args, kwargs)
        params = parts.arrays
        codecs = choice.without_feedback(_CALLER, params, compression)
        placed = placements(_CALLER, params, sharded, axis_name)
        refuse_unmarked_shards(_CALLER, params, sharded, axis_name)

        def vary(tree: Any) -> Any:
            return jax.tree.map(lambda leaf: tracing.vary(leaf, who.axes or ()), tree)

        def local_loss(params: Any) -> tuple[Any, Any]:
            combined = parts.combine(params)
            result = call(*combined)
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise UsageError(
                    "value_and_grad got has_aux=True, but the function did not return a pair. "
                    "Return (loss, aux), or leave out has_aux."
                )
            loss, aux = result if has_aux else (result, None)
            # If `fn` has averaged the loss already, this makes it count once for each participant.
            return vary(loss), (aux, parts.changes(combined))

        # JAX would sum the gradient of a replicated parameter itself, with its own collectives.
        (loss, (aux, changes)), grads = jax.value_and_grad(local_loss, has_aux=True)(vary(params))
        parts.apply(changes)
        with user_call.describe(_CALLER, tree=(loss, grads), reduces=True, name=name):
            loss, grads = _average(loss, grads, codecs, placed, who)
            grads = check_copies(_CALLER, params, sharded, who, grads)
        return ((loss, aux) if has_aux else loss), grads

    return averaged


def _bind(
    fn: Callable[..., Any], argnums: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[models.Partition, Callable[[Any, Any], Any]]:
    """The arguments that are differentiated or may change, and `fn` as a function of only those."""
    is_single = not isinstance(argnums, Sequence)
    positions = _check_argnums(argnums, [argnums] if is_single else argnums, len(args))
    chosen = tuple(args[i] for i in positions)
    stateful = (
        {i: x for i, x in enumerate(args) if i not in positions and models.is_stateful(x)},
        {key: x for key, x in kwargs.items() if models.is_stateful(x)},
    )

    def call(params: Any, stateful: Any) -> Any:
        new = stateful[0] | dict(zip(positions, [params] if is_single else params, strict=True))
        return fn(*(new.get(i, x) for i, x in enumerate(args)), **(kwargs | stateful[1]))

    return models.Partition(chosen[0] if is_single else chosen, stateful, for_gradient=True), call


def _check_argnums(given: Any, numbers: Sequence[Any], count: int) -> list[int]:
    with contextlib.suppress(TypeError, IndexError):
        positions = [range(count)[operator.index(number)] for number in numbers]
        if positions and len(set(positions)) == len(positions):
            return positions
    raise UsageError(
        f"value_and_grad got argnums={given!r:.60}, and a call with {count} positional arguments. "
        "Pass the position of one of those, or a tuple of different positions."
    )


def _average(
    loss: Any,
    grads: Any,
    codecs: Sequence[Codec | None],
    placed: Sequence[Placement],
    who: Participants,
) -> tuple[Any, Any]:
    structure: Any
    leaves, structure = jax.tree.flatten(grads)
    shards = reduce_shards(leaves, placed, who, "mean")

    def without_shards(values: Leaves) -> Any:
        return structure.unflatten(None if i in shards else x for i, x in enumerate(values))

    copies, compression = (loss, without_shards(leaves)), (None, without_shards(codecs))
    loss, means = allreduce(copies, who.axes, op="mean", compression=compression, group=who.within)
    means = structure.flatten_up_to(means)
    return loss, structure.unflatten(shards.get(i, mean) for i, mean in enumerate(means))
