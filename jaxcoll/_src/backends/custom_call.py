"""One bucket as an XLA custom call, in the form that xla_ffi/bindings/xla/decode.h reads."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import mlir

from jaxcoll import _native
from jaxcoll._src.backends import attributes
from jaxcoll._src.compat import compilation, effects, lowering, tracing
from jaxcoll._src.core import buckets
from jaxcoll._src.core.call_spec import CallSpec, Collective, Leaves
from jaxcoll._src.core.group import ReplicaGroup

Operands = Sequence[tuple[Any, Any]]  # MLIR values, and their avals.

PROCESS_ORDER = effects.ProgramOrder()  # The effect of every call in process mode.


def target(collective_name: str) -> str:
    return f"jaxcoll_{collective_name}"


def register_handler(handler: Any, platform: str) -> None:
    for name in _native.kinds:
        jax.ffi.register_ffi_target(target(name), handler, platform=platform)
        compilation.allow_export(target(name))


def pass_token_on(ctx: mlir.LoweringRuleContext, token: Any) -> None:
    """Keeps the tokens of the program's other ordered effects, such as an ordered print."""
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({PROCESS_ORDER: token})))


def read_label_from(label: jax.Array) -> jax.Array:
    """The later calls of this program take their `UserCall` from `attributes.label_operand`.

    It returns `label`, and counts only if that result is used.
    """
    return _read_label_from.bind(label)


def _record_label(ctx: mlir.LoweringRuleContext, label: Any) -> list[Any]:
    _label_operands(ctx)["label"] = (label, ctx.avals_in[0])
    return [label]


def _label_operands(ctx: mlir.LoweringRuleContext) -> dict[str, tuple[Any, Any]]:
    return lowering.module_state(ctx, "jaxcoll: label")


_read_label_from = core.Primitive("jaxcoll_label")
_read_label_from.def_abstract_eval(lambda label: label)
mlir.register_lowering(_read_label_from, _record_label, cacheable=False)


@dataclasses.dataclass(frozen=True)
class Bucket:
    """The leaves that travel in one custom call."""

    collective: Collective
    spec: CallSpec
    groups: Sequence[ReplicaGroup]
    values: Sequence[Any]  # MLIR values.
    avals_in: Sequence[Any]
    avals_out: Sequence[Any]
    site: int  # As in xla_ffi/core/call.h, or attributes.UNNUMBERED.

    @property
    def leaves(self) -> int:
        return len(self.collective.split(self.values)[0])

    def attributes(self) -> dict[str, Any]:
        name = self.collective.name
        return attributes.of_call(name, self.spec, self.leaves, self.groups, site=self.site)

    def aliases(self) -> dict[int, int]:
        """For each operand that the call writes over, the result that it becomes."""
        return {}

    def read_only(self) -> Operands:
        """Operands that a later call may hold on to."""
        return list(zip(self.values, self.avals_in, strict=True))

    def never_run(self) -> "Bucket":
        """A call with the same results, for a branch that is never taken."""
        return dataclasses.replace(self, site=0)

    def emit(
        self,
        ctx: mlir.LoweringRuleContext,
        operands: Operands = (),
        results: Sequence[Any] = (),
        has_side_effect: bool = False,
    ) -> list[Any]:
        """The `operands` and the avals `results` follow those of the leaves."""
        ctx = ctx.replace(
            avals_in=[*self.avals_in, *(aval for _, aval in operands)],
            avals_out=[*self.avals_out, *results],
        )
        has_side_effect |= self.spec.has_side_effect
        rule = jax.ffi.ffi_lowering(
            target(self.collective.name),
            has_side_effect=has_side_effect,
            operand_output_aliases=self.aliases(),
        )
        values = [*self.values, *(value for value, _ in operands)]
        named = self.attributes()
        if _label_operands(ctx):
            named["source"] = np.int32(attributes.LABEL_IN_OPERAND)
        return list(rule(ctx, *values, **named))

    def emit_in_program_order(
        self, ctx: mlir.LoweringRuleContext, token: Any, ignored: Operands = ()
    ) -> list[Any]:
        """Returns the results, then the token that the next call must take."""
        aval = tracing.abstract_token
        operands = [*ignored, *_label_operands(ctx).values(), (token, aval)]
        return self.emit(ctx, operands, [aval], has_side_effect=True)


@dataclasses.dataclass(frozen=True)
class Emitter:
    """What lowering needs to know of a platform's engines."""

    # Emits the buckets of one call so that every rank runs all calls in one order, and returns the
    # results of each. In process mode it also passes the token on.
    emit: Callable[[mlir.LoweringRuleContext, Sequence[Bucket]], Sequence[Leaves]]
    runs_hierarchical: bool = False  # If not, compressed calls are split into levels.
    updates_in_place: bool = False  # Whether error feedback may write over a carried residual.
    max_leaves: int | None = None  # In a bucket.
    bytes_between_hosts: int = buckets.BYTES  # In a bucket whose group spans hosts.
