"""DiLoCo: participants train on their own, and now and then take one outer step together."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxcoll._src.base.errors import UsageError
from jaxcoll._src.compression import choice
from jaxcoll._src.compression.codec import check_integer
from jaxcoll._src.core import user_call
from jaxcoll._src.core.participants import AxisName, Participants, resolve
from jaxcoll._src.core.process_group import Group
from jaxcoll._src.ops import operands
from jaxcoll._src.training.optax import fragments as parts
from jaxcoll._src.training.optax import ownership, rows
from jaxcoll._src.training.optax.branch import branch
from jaxcoll._src.training.optax.reducer import allreduce_gradients
from jaxcoll._src.training.optax.state import (
    LocalStepsState,
    ReducerState,
    check_format,
    current_format,
)
from jaxcoll._src.training.sharded import check_copies

_CALLER = "local_steps"
_FRAGMENTS = 8


def local_steps(
    inner: optax.GradientTransformation,
    outer: optax.GradientTransformation,
    axis_name: AxisName = None,
    *,
    every: int,
    compression: Any = None,
    fragments: int | None = None,
    group: Group | None = None,
    name: str | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Trains each participant's own parameters with `inner`, and joins them every `every` steps.

    The state holds a shared model. How far a participant has moved from it is its outer gradient.
    `outer` steps the shared model by the mean of those, and all participants go on from the result.

    The model is exchanged in fragments, one in each of the first steps of the next round. A
    fragment does not depend on its step's gradients, so it travels while they are computed.

    Args:
      inner: The optimiser of the local steps, such as `optax.adamw`, with no `allreduce_gradients`.
      outer: That of the shared model, such as `optax.sgd(0.7, momentum=0.9, nesterov=True)`. It
        gets one fragment at a time, and each fragment has a state of its own.
      axis_name: As in `jaxcoll.allreduce`. The parameters differ between participants, so inside
        `shard_map` they must vary over it, and the state needs `state_specs`.
      every: The number of steps in a round.
      compression: As in `allreduce_gradients`, always with error feedback.
      fragments: At most `every`, and by default 8. More of them hide a longer transfer, and each
        waits once for the link's latency and the slowest participant.
      group: As in `jaxcoll.allreduce`.
      name: As in `jaxcoll.allreduce`. Without it, the line that counts is the one that updates.
    """
    for role, given in (("inner", inner), ("outer", outer)):
        if not isinstance(given, optax.GradientTransformation):
            raise UsageError(
                f"{_CALLER} got {role}={given!r:.60}. Pass an optimiser, such as optax.sgd(1.0)."
            )
    check_integer("every", every, 1)
    count = min(every, _FRAGMENTS) if fragments is None else fragments
    check_integer("fragments", count, 1)
    if count > every:
        raise UsageError(
            f"{_CALLER} got fragments={count}, but a round of {every} steps can send only one in "
            "each. Lower it, or raise every."
        )
    choice.check(_CALLER, compression)
    inner = optax.with_extra_args_support(inner)
    steps = _LocalSteps(inner, outer, axis_name, every, compression, count, group, name)
    return optax.GradientTransformationExtraArgs(steps.init, steps.update)


@dataclasses.dataclass(frozen=True, eq=False)
class _LocalSteps:
    inner: optax.GradientTransformationExtraArgs
    outer: optax.GradientTransformation
    axis_name: AxisName
    every: int
    compression: Any
    count: int  # Of fragments.
    group: Group | None
    name: str | None

    def init(self, params: Any) -> LocalStepsState:
        _check_floats(params)
        shared = self._split(params)
        reducer_state = self._reducer(params).init(parts.take(shared, 0))
        if isinstance(reducer_state, ReducerState):
            reducer_state = reducer_state._replace(
                residuals=_repeat(reducer_state.residuals, self.count, axis=1),
                factors=_repeat(reducer_state.factors, self.count, axis=0),
            )
        like = next(iter(jax.tree.leaves(params)), 0.0)
        return LocalStepsState(
            current_format(),
            jnp.zeros((), jnp.int32),
            jax.tree.map(lambda x: rows.repeat(x, self.axis_name, like), self.inner.init(params)),
            shared,
            jax.vmap(self.outer.init, axis_size=self.count)(shared),
            reducer_state,
        )

    def update(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        check_format(_CALLER, state, LocalStepsState)
        who = resolve(_CALLER, self.axis_name, group=self.group)
        stacked = self._split(params)
        _check_params(params, stacked, state, who)

        local_state = jax.tree.map(lambda x: rows.own(x, who), state.local_state)
        updates, local_state = self.inner.update(updates, local_state, params, **extra)

        index = jnp.minimum(state.steps % self.every, self.count - 1)
        is_due = (state.steps >= self.every) & (state.steps % self.every < self.count)
        own = parts.take(stacked, index)
        before = _take(state, index)
        after = branch(is_due, lambda: self._outer_step(before, own, params, who), lambda: before)

        def rejoin(update: Any, shared: jax.Array, own: jax.Array) -> jax.Array:
            return parts.add(update, jnp.where(is_due, shared - own, 0), index, self.count)

        return jax.tree.map(rejoin, updates, after.shared, own), _put(state, after, index)._replace(
            format=ownership.claim(_CALLER, state.format, state.steps > 0, who),
            steps=optax.safe_increment(state.steps),
            local_state=jax.tree.map(_as_rows, local_state, state.local_state),
        )

    def _outer_step(
        self, state: LocalStepsState, own: Any, params: Any, who: Participants
    ) -> LocalStepsState:
        """`state` and `own` hold one fragment."""
        moved = jax.tree.map(jnp.subtract, state.shared, own)
        arguments = f"every={self.every} fragments={self.count}"
        with user_call.describe(_CALLER, who, moved, arguments, reduces=True, name=self.name):
            gradients, reducer_state = self._reducer(params).update(moved, state.reducer_state)
            advice = "All must pass the same parameters to init: broadcast them first."
            gradients = branch(
                state.steps == self.every,
                lambda: check_copies(_CALLER, state.shared, None, who, gradients, advice),
                lambda: gradients,
            )
        updates, outer_state = self.outer.update(gradients, state.outer_state, state.shared)
        return state._replace(
            shared=optax.apply_updates(state.shared, updates),
            outer_state=outer_state,
            reducer_state=reducer_state,
        )

    def _split(self, params: Any) -> Any:
        def split(leaf: Any) -> jax.Array:
            stacked = parts.split(leaf, self.count)
            return stacked.astype(jnp.promote_types(stacked.dtype, jnp.float32))

        return jax.tree.map(split, params)

    def _reducer(self, params: Any) -> optax.GradientTransformation:
        """A function in `compression` sees the shapes of the parameters, not of their fragments."""
        chosen = choice.for_each_leaf(_CALLER, "compression", self.compression, params)
        return allreduce_gradients(
            self.axis_name,
            compression=jax.tree.unflatten(jax.tree.structure(params), chosen),
            error_feedback=True,
            sharded=False,
            group=self.group,
        )


def _check_params(params: Any, stacked: Any, state: LocalStepsState, who: Participants) -> None:
    if params is None:
        raise UsageError(f"{_CALLER} needs the parameters. Call update(grads, state, params).")
    wanted = [each.shape for each in jax.tree.leaves(stacked)]
    if wanted != [jnp.shape(each) for each in jax.tree.leaves(state.shared)]:
        raise UsageError(
            f"{_CALLER} got a state that was made for other parameters, or for another number "
            "of fragments. Pass the same fragments= as then, or call init again."
        )
    for path, leaf in jax.tree.leaves_with_path(params):
        if axes := operands.invariant_axes(leaf, who):
            raise UsageError(
                f"{_CALLER} got params{jax.tree_util.keystr(path)}, which is replicated over "
                f"{axes[0]!r}, but each participant trains parameters of its own. Give them a "
                "leading axis that shard_map splits, and pass each participant's row."
            )


def _check_floats(params: Any) -> None:
    for path, leaf in jax.tree.leaves_with_path(params):
        if not jnp.issubdtype(dtype := jax.typeof(leaf).dtype, jnp.inexact):
            raise UsageError(
                f"{_CALLER} got params{jax.tree_util.keystr(path)} of dtype {dtype}, which cannot "
                "be averaged. Pass only the floating-point parameters."
            )


def _as_rows(value: Any, old_rows: jax.Array) -> jax.Array:
    return jnp.broadcast_to(value, old_rows.shape)


def _repeat(tree: Any, count: int, axis: int) -> Any:
    return jax.tree.map(lambda x: jnp.expand_dims(x, axis).repeat(count, axis), tree)


def _take(state: LocalStepsState, index: Any) -> LocalStepsState:
    """The state of one fragment, without the inner optimiser's."""
    reducer_state = state.reducer_state
    if isinstance(reducer_state, ReducerState):
        reducer_state = reducer_state._replace(
            residuals=parts.take(reducer_state.residuals, index, axis=1),
            factors=parts.take(reducer_state.factors, index),
        )
    shared, outer_state = parts.take((state.shared, state.outer_state), index)
    return LocalStepsState(state.format, state.steps, None, shared, outer_state, reducer_state)


def _put(state: LocalStepsState, fragment: LocalStepsState, index: Any) -> LocalStepsState:
    """Undoes `_take`."""
    old, new = state.reducer_state, fragment.reducer_state
    if isinstance(new, ReducerState):
        new = new._replace(
            residuals=parts.put(old.residuals, new.residuals, index, axis=1),
            factors=parts.put(old.factors, new.factors, index),
        )
    return state._replace(
        shared=parts.put(state.shared, fragment.shared, index),
        outer_state=parts.put(state.outer_state, fragment.outer_state, index),
        reducer_state=new,
    )
