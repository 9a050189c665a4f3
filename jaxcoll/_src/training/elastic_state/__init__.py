"""The state of an elastic job: how it outlives a failed step, and how a newcomer gets it."""

from jaxcoll._src.training.elastic_state.heap import keep_freed_memory
from jaxcoll._src.training.elastic_state.outline import Outline
from jaxcoll._src.training.elastic_state.sharing import checksum_of, transfer
from jaxcoll._src.training.elastic_state.snapshot import Snapshot
from jaxcoll._src.training.elastic_state.warm_up import warming_up

__all__ = ["Outline", "Snapshot", "checksum_of", "keep_freed_memory", "transfer", "warming_up"]
