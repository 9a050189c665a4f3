"""The step between a call of a compiled program and its execution."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from jax._src import dispatch
from jax._src.interpreters import pxla

_SIGNATURE = inspect.signature(pxla.ExecuteReplicated)


class Program(NamedTuple):
    name: str
    effects: frozenset[Any]
    has_callbacks: bool


def around_execution(run: Callable[[Program, Callable[[], Any]], Any]) -> None:
    """`run` gets each program with effects that is compiled from now on, and a function to run it.

    It gets every run, also of a program that was compiled ahead of time. The exception is one with
    no callback and only the effects of process mode, which soon takes `fast_dispatch.py`.
    """
    base: Any = pxla.ExecuteReplicated

    class Execute(base):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            given = _SIGNATURE.bind(*args, **kwargs).arguments
            effects = frozenset([*given["ordered_effects"], *given["unordered_effects"]])
            self.program = Program(given["name"], effects, given["has_host_callbacks"])

        def __call__(self, *args: Any) -> Any:
            execute = functools.partial(super().__call__, *args)
            return run(self.program, execute) if self.program.effects else execute()

    pxla.ExecuteReplicated = Execute  # type: ignore[misc]


def wait_for(effect: Any) -> None:
    """Waits for this thread's last program with the ordered `effect`, and raises its error."""
    dispatch.runtime_tokens.current_tokens[effect].block_until_ready()
