"""Errors raised from Python. Each text gives the cause, then the fix."""

import itertools
from collections.abc import Iterable

_LONGEST_RUNS = 400


class JaxcollError(Exception):
    """Puts `jaxcoll:` before the message, as the native engines do."""

    def __str__(self) -> str:
        return f"jaxcoll: {super().__str__()}"


class UsageError(JaxcollError, ValueError):
    """An argument, a setting or the place of a call is wrong. It is a `ValueError`."""


class JobError(JaxcollError, RuntimeError):
    """The job could not start or go on. It is a `RuntimeError`.

    A fault inside a compiled program raises one of JAX's own exceptions instead: see `failure`.
    """


def tag(kind: str, ranks: Iterable[int] = ()) -> str:
    """Ends a text, for `jaxcoll.failure` to read. As `Tag` in xla_ffi/fault/blame.cc."""
    runs = ""
    for _, pairs in itertools.groupby(enumerate(sorted(set(ranks))), lambda p: p[1] - p[0]):
        first, *rest = (rank for _, rank in pairs)
        if len(runs) < _LONGEST_RUNS:
            runs += f"{',' if runs else ' ranks='}{first}" + (f"-{rest[-1]}" if rest else "")
    return f" [kind={kind}{runs}]"
