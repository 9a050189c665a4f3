"""What a worker and the coordinator say to each other, once both have proven the secret (auth.py).

    worker: its `Hello`       coordinator: admitted
    coordinator, once all have come: rank, size       worker: facts
    coordinator, if the facts agree: service, the id of JAX's service

Each is a line of JSON, and any of the coordinator's may be an `error` instead. The connection then
passes to the fault monitor, whose messages are in xla_ffi/fault/protocol.h.
"""

import ipaddress
import json
from typing import Any

VERSION = 7
MAX_LINE_BYTES = 8192
MAX_RANKS = 1 << 20
HEARTBEAT_SECONDS = 1.0  # These two are as in xla_ffi/fault/.
QUIET_SECONDS = 2.5
LOOPBACK = "127.0.0.1"


def encode(**fields: Any) -> bytes:
    return json.dumps({"jaxcoll": VERSION, **fields}).encode()


def encode_error(text: str, **fields: Any) -> bytes:
    """Drops as much of the middle as it must, which keeps the cause and the fix."""
    kept = len(text) // 2
    line = encode(error=text, **fields)
    while len(line) >= MAX_LINE_BYTES:
        kept = kept * 3 // 4
        line = encode(error=f"{text[:kept]} [...] {text[-kept:]}", **fields)
    return line


def decode(line: bytes) -> dict[str, Any] | None:
    """Gives None for a line that no version of jaxcoll wrote."""
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return fields if isinstance(fields, dict) and "jaxcoll" in fields else None


def silence_limit(timeout: float) -> float:
    """How long the other end of a connection may say nothing, in a job with this timeout."""
    return max(timeout, 5 * HEARTBEAT_SECONDS)


def plain_ip(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """Parses an address, and undoes the IPv6 wrapping that a dual-stack socket gives IPv4."""
    address = ipaddress.ip_address(text)
    return getattr(address, "ipv4_mapped", None) or address
