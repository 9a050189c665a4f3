"""A compressed allreduce that adds the last step's residuals, and gives the next ones."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxcoll._src.backends.xla import lax_feedback
from jaxcoll._src.compat import tracing
from jaxcoll._src.compression.encoding import Encoding
from jaxcoll._src.core.call_spec import CallSpec, Leaves
from jaxcoll._src.core.participants import Participants
from jaxcoll._src.ops.reduce import allreduce_leaves, reduce_leaves
from jaxcoll._src.primitives import feedback


@dataclasses.dataclass(frozen=True)
class Residuals:
    """The next residuals, which count only if the whole step is finite."""

    is_finite: Any = True  # Whether the results of their own leaves are.
    new: Leaves = ()
    previous: Leaves = ()

    def settle(self, is_finite: Any) -> Leaves:
        """The new residuals, or else the previous ones."""
        if not self.new:
            return []
        if not isinstance(is_finite, jax.core.Tracer):
            return self.new if is_finite else self.previous
        return _choose(is_finite, self.new, lax.stop_gradient(self.previous))


def reduce_with_feedback(
    caller: str,
    leaves: Leaves,
    who: Participants,
    op: str,
    encodings: Sequence[Encoding | None],
    carried: Leaves,
    scale: Any,
) -> tuple[Leaves, Residuals]:
    """Sends `leaf + carried * scale` for each leaf whose encoding asks for a residual.

    `carried` has a float32 array for each of those, of the leaf's size.
    """
    residuals = Residuals()

    def run(some: Leaves, spec: CallSpec) -> Leaves:
        nonlocal residuals
        if not spec.with_residuals():
            return allreduce_leaves(some, spec)
        operands = [*some, *carried, jnp.asarray(scale, jnp.float32)]
        if who.axes == () or who.spans_vmap:
            flat = lax_feedback.allreduce(allreduce_leaves, operands, spec)
        else:
            typed = dataclasses.replace(spec, invariant=who.can_be_invariant)
            flat = feedback.allreduce(operands, typed)
        results = lax_feedback.Results.of(flat, spec)
        residuals = Residuals(results.overflowed == 0, results.residuals, results.previous)
        return results.sums

    return reduce_leaves(caller, leaves, who, op, run, encodings), residuals


@jax.jit
def _choose(keeps_new: jax.Array, new: Leaves, previous: Leaves) -> Leaves:
    # A GPU would have to stop for the host to read a loop's condition.
    return lax.platform_dependent(keeps_new, new, previous, cpu=_by_loop, default=_by_select)


def _by_loop(keeps_new: jax.Array, new: Leaves, previous: Leaves) -> Leaves:
    """A loop that does not run touches no memory, where a select or a conditional copies it all."""

    def restore(carry: tuple[jax.Array, list[Any]]) -> tuple[jax.Array, list[Any]]:
        pairs = zip(previous, new, strict=True)
        return ~carry[0], [tracing.vary(old, tracing.varying_axes(x)) for old, x in pairs]

    return lax.while_loop(lambda carry: ~carry[0], restore, (keeps_new, list(new)))[1]


def _by_select(keeps_new: jax.Array, new: Leaves, previous: Leaves) -> Leaves:
    return [jnp.where(keeps_new, a, b) for a, b in zip(new, previous, strict=True)]
