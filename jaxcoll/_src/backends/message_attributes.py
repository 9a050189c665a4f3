"""A send, recv or sendrecv as the attributes that xla_ffi/bindings/xla/decode_message.h reads."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcoll._src.core.user_call import digest_of

TARGETS = ("jaxcoll_send", "jaxcoll_recv", "jaxcoll_sendrecv")

# As in xla_ffi/core/message.h.
NO_PEER = -(2**31)
"""Stands for None, which means no peer, where `dest` or `source` is traced."""
ANY_SOURCE = NO_PEER + 1
"""As the `source` of a receive, accepts a message from any rank."""
ANY_TAG = NO_PEER + 2
"""As the `tag` of a receive, accepts a message with any tag."""
STATUS_WORDS = 5


class Payload(NamedTuple):
    leaves: int
    digest: int  # Of the tree, dtypes and shapes. Both ends must agree on it.
    text: str  # The same, for errors.


def of_message(
    *,
    function: str,
    members: Sequence[int] | None,
    sent: Payload | None,
    received: Payload | None,
    envelope: tuple[int, int, int, int, int] | None,
    channel: int = 0,
    depth: int = 0,
    moving: int = 0,
) -> dict[str, Any]:
    """The attributes of one custom call.

    Args:
      function: as errors name the call.
      members: the ranks of the group, or None for the whole job, whatever its size.
      sent: the first operands.
      received: the first results. The next, in every call, is the `MessageStatus`, as int32.
      envelope: dest, source, the tag of each, and the key of the user's line. If it is None, the
        operand after the sent leaves holds these, as int32.
      channel: messages match only within one.
      depth: how many derivatives are being taken of the call.
      moving: a bit for each of those in which the sent tree has a tangent.
    """
    ranks = tuple(members or ())
    sent, received = sent or Payload(0, 0, ""), received or Payload(0, 0, "")
    numbers = [digest_of(ranks), channel, depth, moving, sent.leaves, sent.digest]
    numbers += [received.leaves, received.digest]
    texts = (text.replace("\t", " ") for text in (function, sent.text, received.text))
    return {
        "envelope": np.array(envelope or (), np.int32),
        "label": "\t".join(texts),
        "members": np.array(ranks, np.int32),
        "numbers": np.array(numbers, np.int64),
    }
