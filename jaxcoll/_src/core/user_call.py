"""A call as the user wrote it: what all ranks must agree on, and how an error shows it.

A public function may make several primitive calls, and a derivative makes more. Each of them
carries the `UserCall` that it came from, and the engines compare its digest.
"""

import contextlib
import contextvars
import dataclasses
import functools
import hashlib
from collections.abc import Iterator
from typing import Any

import jax

from jaxcoll._src.base.errors import UsageError
from jaxcoll._src.compat import tracing
from jaxcoll._src.core import source_lines, tree_text
from jaxcoll._src.core.participants import Participants

_MAX_TREE_LENGTH = 2500
_MAX_ARGUMENTS_LENGTH = 400
_MAX_LISTED = 8
_NO_TREE = jax.tree.structure(None)


@dataclasses.dataclass(frozen=True)
class UserCall:
    function: str = ""  # "allreduce", or "gradient of allreduce".
    arguments: str = ""  # "{'loss': float32[]} sum", cut short if it is long.
    digest: int = 0  # Of both in full, of the axes, and of a reduction's name or line.
    line: int = source_lines.UNKNOWN

    def derivative(self, kind: str) -> "UserCall":
        # JAX makes a gradient by transposing a tangent.
        function = f"{kind} of {self.function.removeprefix('tangent of ')}"
        return dataclasses.replace(self, function=function, digest=digest_of(self.digest, kind))

    def batched(self, dims: tuple[int | None, ...]) -> "UserCall":
        """Ranks that batch different axes of a square array would agree on every shape."""
        if all(dim is None for dim in dims):
            return self
        axes = "/".join(map(str, dict.fromkeys(dims)))
        arguments = f"{self.arguments} batched on axis {axes}"
        return dataclasses.replace(self, arguments=arguments, digest=digest_of(self.digest, dims))


_current: contextvars.ContextVar[UserCall | None] = contextvars.ContextVar("call", default=None)


def current() -> UserCall:
    """The call of the public function that is running."""
    return _current.get() or UserCall()


@contextlib.contextmanager
def describe(
    function: str,
    who: Participants | None = None,
    tree: Any = None,
    arguments: str = "",
    *,
    reduces: bool = False,
    name: str | None = None,
) -> Iterator[None]:
    """Says that the primitive calls within are on behalf of `function`.

    If it `reduces`, ranks must make it with one `name`, or else from one line. Within another
    description this adds only to the digest, since the user called the outer function.
    """
    if name is not None and not isinstance(name, str):
        raise UsageError(f"{function} got name={name!r:.60}. Pass a string, or None.")
    leaves, structure = jax.tree.flatten(tree)
    types = tuple((x.dtype, x.shape) for x in map(tracing.shaped, leaves))
    outer = _current.get()
    line = source_lines.key_of_caller() if outer is None else source_lines.UNKNOWN
    key = (function, who, structure, types, arguments, name, line, reduces, outer)
    try:
        call = _describe_cached(*key)
    except (TypeError, ValueError):  # JAX cannot compare this tree's static fields.
        call = _describe(*key)
    token = _current.set(call)
    try:
        yield
    finally:
        _current.reset(token)


def digest_of(*parts: Any) -> int:
    """63 bits that are the same in every process. `parts` are strings, numbers and tuples."""
    return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=8).digest()) >> 1


def abridge(words: list[str]) -> str:
    """No longer for a thousand words than for a few, since compiled programs hold it."""
    return " ".join(words if len(words) <= _MAX_LISTED else [*words[: _MAX_LISTED - 1], "..."])


def fit_tree(text: str) -> str:
    """A tree's text, as an error shows it."""
    return _fit(text, _MAX_TREE_LENGTH)


def _describe(
    function: str,
    who: Participants | None,
    structure: Any,
    types: tuple[tuple[Any, tuple[int, ...]], ...],
    arguments: str,
    name: str | None,
    line: int,
    reduces: bool,
    outer: UserCall | None,
) -> UserCall:
    leaves = (f"{dtype}[{','.join(map(str, shape))}]" for dtype, shape in types)
    tree = "" if structure == _NO_TREE else tree_text.of_tree(structure, leaves)
    words = [arguments, _describe_groups(who), "" if name is None else f"name={name!r}"]
    arguments = " ".join(filter(None, words))
    axes = who and who.axes and tuple(map(tree_text.of_key, who.axes))
    digest = digest_of(function, tree, arguments, axes, line if reduces and name is None else None)
    if outer is not None:
        return dataclasses.replace(outer, digest=digest_of(outer.digest, digest))
    shown = f"{fit_tree(tree)} {_fit(arguments, _MAX_ARGUMENTS_LENGTH)}".strip()
    return UserCall(function, shown, digest, line)


_describe_cached = functools.lru_cache(maxsize=256)(_describe)


def _describe_groups(who: Participants | None) -> str:
    """Only for people: the engines compare the groups themselves."""
    if who and who.within:
        return who.place
    if who is None or who.groups is None or who.groups == (tuple(range(who.count)),):
        return ""
    if who.count > _MAX_LISTED:
        return f"in {len(who.groups)} groups"
    return f"in groups {sorted(map(list, who.groups))}"


def _fit(text: str, length: int) -> str:
    text = text.encode("unicode_escape").decode()
    return text if len(text) <= length else f"{text[:length]}..."
