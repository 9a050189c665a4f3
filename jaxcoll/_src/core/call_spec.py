"""What a collective is, and what one call of it asks for."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

from jaxcoll._src.compression.encoding import Encoding
from jaxcoll._src.core import user_call
from jaxcoll._src.core.participants import Participants
from jaxcoll._src.runtime import world

# In the order of Op in xla_ffi/core/dtype.h.
Op = Literal["sum", "mean", "min", "max", "prod", "and", "or", "xor"]
OPS: tuple[Op, ...] = get_args(Op)
BITWISE_OPS = ("and", "or", "xor")

NO_SOURCE = -1

Leaves = Sequence[Any]


@dataclasses.dataclass(frozen=True)
class CallSpec:
    """The one parameter of every primitive."""

    who: Participants
    op: str = "sum"
    # Whether the result is one value that all share, which decides the transpose. In mesh mode it
    # is typed so.
    invariant: bool = False
    engine: str = dataclasses.field(default_factory=lambda: world.current().settings.engine)
    encodings: tuple[Encoding | None, ...] = ()  # By leaf, or empty if all travel exactly.
    # By member of a group: the member whose value it gets, the root, or in a scan the previous.
    sources: tuple[int, ...] = ()
    is_root: bool = True  # False where only the root holds the whole, and this process is not it.
    rows: tuple[int, ...] = ()  # For a ragged call: of the input, and of the result.
    can_call_host: bool = True  # False while it is lowered for a platform that is not here.
    call: user_call.UserCall = dataclasses.field(default_factory=user_call.current)
    # Which of the call's leaves these are, or empty for the first ones. Ranks must agree on it.
    selection: tuple[int, ...] = ()
    uses_rank: bool = False  # Whether the code around the call holds this participant's index.
    has_side_effect: bool = False  # Keeps a mesh-mode call even if its results are not used.

    @property
    def rank(self) -> int | None:
        """The only process that may run the call, if its rank was a constant in the tracing."""
        who = self.who
        is_bound = who.job_size > 0 and (self.uses_rank or who.groups)
        return who.rank_of(who.index()) if is_bound else None

    def select(self, indices: Sequence[int]) -> "CallSpec":
        """The spec for some of the leaves. Whatever a spec holds for each leaf is narrowed here."""
        encodings = tuple(self.encodings[i] for i in indices) if self.encodings else ()
        selection = tuple(self.selection[i] for i in indices) if self.selection else tuple(indices)
        return dataclasses.replace(
            self,
            encodings=encodings if any(encodings) else (),
            selection=() if selection == tuple(range(len(selection))) else selection,
        )

    def derivative(self, kind: str) -> "CallSpec":
        """The spec of a call that carries this one's tangents or gradients."""
        return dataclasses.replace(self.exact(), call=self.call.derivative(kind))

    def reversed(self) -> "CallSpec":
        """Of a permutation or a scan, the one in which every value goes the other way."""
        targets = {source: target for target, source in enumerate(self.sources)}
        back = tuple(targets.get(member, NO_SOURCE) for member in range(len(self.sources)))
        return dataclasses.replace(self, sources=back)

    def exact(self) -> "CallSpec":
        """Derivatives follow this spec, so that they pass straight through the rounding."""
        return dataclasses.replace(self, encodings=())

    def with_residuals(self) -> list[int]:
        """The leaves that have a residual. These follow the results of all the leaves."""
        return [i for i, encoding in enumerate(self.encodings) if encoding and encoding.residual]


@dataclasses.dataclass(frozen=True)
class Collective:
    """All that sets one collective apart from the others.

    A leaf is one block, or is stacked: it has a first axis with one block for each member of the
    group. The public functions move other axes there, so that primitives need not know of them.
    """

    name: str
    lax_equivalent: Callable[[Leaves, CallSpec], Leaves]
    transpose: Callable[[Leaves, CallSpec], Leaves]
    reduces: bool = False
    stacked_input: bool = False
    stacked_output: bool = False
    # The side that is a stack of no blocks, except on the root.
    only_root: Literal["input", "output"] | None = None
    any_size: bool = False  # Whether one compiled call serves any members of an elastic job.
    has_feedback: bool = False  # Whether its operands and results are those of lax_feedback.py.
    ragged: bool = False  # If so, leaves are rows, and one more operand holds the lengths.
    # Its compressed form for the Levels of lowering/hierarchical.py.
    hierarchical: Callable[[Leaves, CallSpec, Any], Leaves] | None = None

    def stacks_output(self, spec: CallSpec) -> bool:
        return self.stacked_output or not self.has_output(spec)

    def has_output(self, spec: CallSpec) -> bool:
        return self.only_root != "output" or spec.is_root

    def common_shape(self, leaf: Any) -> tuple[int, ...]:
        """Of a leaf's shape, the part that is the same on every participant."""
        return tuple(leaf.shape[1:] if self.only_root == "input" else leaf.shape)

    def split(self, operands: Leaves) -> tuple[Leaves, Leaves]:
        """The leaves, and the operands that only steer the call and have no result."""
        return (operands[:-1], operands[-1:]) if self.ragged else (operands, [])
