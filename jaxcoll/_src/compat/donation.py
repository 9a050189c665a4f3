"""Keeps `jit` from donating arrays that must outlive the call."""

from collections.abc import Callable
from typing import Any

from jax._src import pjit
from jax._src.lib import _jax

from jaxcoll._src.compat.effects import Communication


def spare(kept_ids: Callable[[], set[int]]) -> None:
    """A program with a process-mode call then writes its results to new memory instead.

    The first call with each signature decides that for later ones, which take the fast dispatch.
    If that call has donated an argument, XLA copies the kept arrays that come in its place.
    """
    infer_params = pjit._infer_params

    def infer_without_donation(*args: Any, **kwargs: Any) -> Any:
        inferred, operands = infer_params(*args, **kwargs)
        params = inferred.params
        if any(params["donated_invars"]) and Communication() in params["jaxpr"].effects:
            kept = kept_ids()
            pairs = zip(params["donated_invars"], operands, strict=True)
            donated = tuple(is_donated and id(x) not in kept for is_donated, x in pairs)
            inferred = inferred._replace(params=params | {"donated_invars": donated})
        return inferred, operands

    pjit._infer_params = infer_without_donation


def decide_again() -> None:
    """At the next call of each function. Traces and compiled programs stay."""
    _jax.PjitFunctionCache.clear_all()
