"""The codecs that `compression=` takes, and a report that helps to choose between them.

Each name, such as "int8", stands for its codec with the default parameters. Block codecs take:

- `block_size`: How many values share a 16-bit scale: a power of two from 32 to 4096.
- `stochastic`: Whether to round up or down at random, so that the error has no bias.
- `seed`: Selects the random numbers, which otherwise depend on the value, its place and its
  sender. So there is no key to pass, and equal inputs round equally.
"""

from jaxcoll._src.compression.formats import BF16, FP8, FP16, Int4, Int8, Sign
from jaxcoll._src.compression.powersgd import PowerSGD
from jaxcoll._src.compression.report import report
from jaxcoll._src.compression.topk import TopK

__all__ = ["BF16", "FP8", "FP16", "Int4", "Int8", "PowerSGD", "Sign", "TopK", "report"]
