"""The effects that keep a program's calls, and order them. `program_order.py` orders programs."""

import dataclasses

from jax._src import core, dispatch, effects

__all__ = ["PROCESS_EFFECTS", "Communication", "ProgramOrder", "forget_tokens"]


# Both are dataclasses because jax.export serialises only effects whose instances are all equal.
@dataclasses.dataclass(frozen=True, repr=False)
class ProgramOrder(core.Effect):
    """Keeps calls in the program's order, and keeps them if nobody uses their results."""

    def __repr__(self) -> str:
        return "jaxcoll"


@dataclasses.dataclass(frozen=True, repr=False)
class Communication(core.Effect):
    """Keeps a call whose results are not used, without ordering it.

    It also keeps JAX from giving `jit(f).lower(x).compile()` a fast dispatch that passes no token.
    JAX avoids that path for a program with an unordered effect, and overlooks ordered ones.
    """

    def __repr__(self) -> str:
        return "jaxcoll.io"


PROCESS_EFFECTS = frozenset({ProgramOrder(), Communication()})


def allow_everywhere(effect: type) -> None:
    for kinds in (
        effects.lowerable_effects,
        effects.control_flow_allowed_effects,
        effects.custom_derivatives_allowed_effects,
        effects.remat_allowed_effects,
    ):
        kinds.add_type(effect)


allow_everywhere(ProgramOrder)
allow_everywhere(Communication)
effects.ordered_effects.add_type(ProgramOrder)
# Or the derivative of a scan would drop a call whose results this process does not use.
effects.partial_eval_kept_effects.add_type(ProgramOrder)
# So that a program on several devices reaches our lowering, whose error gives the fix.
effects.shardable_ordered_effects.add_type(ProgramOrder)


def forget_tokens() -> None:
    """Keeps JAX's exit handlers from waiting for ordered effects, or raising their errors again."""
    dispatch.runtime_tokens.clear()
