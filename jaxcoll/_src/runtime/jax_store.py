"""A store in JAX's coordination service, for a job that the program has started through that.

Its ranks meet here, until they have a coordinator. Anyone can write to that service, so values are
signed.
"""

import hmac
import os
import secrets
from collections.abc import Callable

from jaxcoll._src.base.config import Settings
from jaxcoll._src.base.errors import JaxcollError, JobError, tag
from jaxcoll._src.compat import distributed
from jaxcoll._src.runtime.network import secret
from jaxcoll._src.runtime.store import SharedStore

_SIGNATURE_BYTES = 32
_RANK_BYTES = 4
# The service cannot tell a rank that a value has come, except by answering. All ranks together ask
# it no more often than this.
_REQUESTS_PER_SECOND = 2000


class JaxStore(SharedStore):
    """Call `agree_on_key` first."""

    def __init__(
        self, settings: Settings, reason_to_stop: Callable[[str], JaxcollError | None]
    ) -> None:
        self._service = _ServiceClient(settings)
        super().__init__(self._service, settings, reason_to_stop)

    def agree_on_key(self, settings: Settings) -> bytes:
        """Each rank adds a random number, so that an earlier job's values cannot be replayed."""
        known, own = secret.load(settings), os.urandom(16)
        self._service.signing_key = secret.derive(known, "nonces")
        nonces = self.exchange("nonces", own)
        if nonces[self._rank] != own:
            raise self._service.refusal(0)
        key = secret.derive(known, "job", b"".join(nonces).hex())
        self._service.signing_key = secret.derive(key, "store")
        return key


class _ServiceClient:
    def __init__(self, settings: Settings) -> None:
        assert settings.rank is not None and settings.size is not None
        self.signing_key = os.urandom(32)  # Until the ranks have agreed on one.
        self._settings, self._rank, self._size = settings, settings.rank, settings.size
        self._awaited: dict[str, int] = {}  # By key, a rank that has made no offer.

    @property
    def coordinator(self) -> str:
        return distributed.coordinator_host()

    def put(self, key: str, value: bytes) -> None:
        body = self._rank.to_bytes(_RANK_BYTES) + value
        distributed.put(f"jaxcoll/{key}", self._signature(key, body) + body)

    def get(self, key: str, seconds: float) -> bytes | None:
        if seconds:
            seconds = max(seconds, self._size / _REQUESTS_PER_SECOND)
        signed = distributed.get(f"jaxcoll/{key}", seconds)
        return None if signed is None else self._verified(key, signed)

    def offer(self, key: str, value: bytes) -> None:
        self.put(f"offers/{key}/{self._rank}", value)

    def take_offers(self, key: str, seconds: float) -> list[bytes] | None:
        """It lists them again only when a random one has come, so about log N times in all."""
        while key not in self._awaited or self._has_offered(key, self._awaited[key], seconds):
            offers = distributed.list_directory(f"jaxcoll/offers/{key}")
            if not (absent := self._not_among(offers)):
                ranks = range(self._size)
                return [self._verified(f"offers/{key}/{r}", offers[str(r)]) for r in ranks]
            self._awaited[key] = secrets.choice(absent)
        return None

    def absent(self, key: str, seconds: float) -> list[int]:
        return self._not_among(distributed.list_directory(f"jaxcoll/offers/{key}"))

    def refusal(self, writer: int) -> JobError:
        ranks = [writer] if writer < self._size else []
        return JobError(
            f"rank {self._rank} and {f'rank {writer}' if ranks else 'another'} differ in their "
            "secret, or a stranger has written to JAX's store. "
            + secret.how_to_share(self._settings, distributed.coordinator_host())
            + tag("mismatch", ranks)
        )

    def _has_offered(self, key: str, rank: int, seconds: float) -> bool:
        return distributed.get(f"jaxcoll/offers/{key}/{rank}", seconds) is not None

    def _not_among(self, offers: dict[str, bytes]) -> list[int]:
        return [rank for rank in range(self._size) if str(rank) not in offers]

    def _signature(self, key: str, body: bytes) -> bytes:
        return hmac.digest(secret.derive(self.signing_key, key), body, "sha256")

    def _verified(self, key: str, signed: bytes) -> bytes:
        signature, body = signed[:_SIGNATURE_BYTES], signed[_SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, self._signature(key, body)):
            raise self.refusal(int.from_bytes(body[:_RANK_BYTES]))
        return body[_RANK_BYTES:]
