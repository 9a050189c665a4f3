"""How one leaf of a call is compressed."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxcoll._src.compression.formats import BlockCodec

FIELDS = 5  # For each leaf in `attribute`. The first is 0 for an exact one.


@dataclasses.dataclass(frozen=True)
class Encoding:
    codec: BlockCodec
    # Blocks start afresh after this many values. It is the size that the caller sees, so that vmap
    # encodes each element of its batch as it would be encoded alone.
    row: int
    # Whether the call also returns what it dropped. Residuals follow the results of all leaves.
    residual: bool = False


def attribute(encodings: Sequence[Encoding | None]) -> np.ndarray:
    """The form that xla_ffi/bindings/xla/decode_encoding.cc reads."""
    fields = np.zeros((len(encodings), FIELDS), np.int64)
    next_result = len(encodings)
    for index, encoding in enumerate(encodings):
        if encoding is not None:
            codec, seed = encoding.codec, encoding.codec._noise_seed()
            fields[index, :3] = codec._number, codec.block_size, encoding.row
            fields[index, 3] = -1 if seed is None else seed
            fields[index, 4] = next_result if encoding.residual else -1
            next_result += encoding.residual
    return fields.ravel()
