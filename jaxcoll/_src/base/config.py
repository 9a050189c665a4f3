"""The `JAXCOLL_*` environment variables. A new one is a field of `Settings`.

The manual's table of variables is made from those fields and their docstrings.
"""

import contextlib
import dataclasses
import ipaddress
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxcoll._src.base.errors import UsageError

# About three years. Any deadline then fits the integer types that native code keeps it in.
_MAX_SECONDS = 1e8
MAX_NAME_LENGTH = 255
ALGORITHMS = ("auto", "ring", "tree", "recursive_doubling")
# For the gradient sums of a sharded jit, which have nowhere to keep what a codec drops.
STATELESS_CODECS = ("bf16", "fp16", "int8", "fp8")
_MAX_TRACE_CALLS = 1_000_000


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class ZooKeeperPath(NamedTuple):
    servers: tuple[Address, ...]
    path: str

    def __str__(self) -> str:
        return f"zk://{','.join(map(str, self.servers))}{self.path}"


# A parser raises ValueError with the words that complete "Set it to ...".


def parse_address(text: str) -> Address:
    expected = "host:port, such as node-a:29500 or [::1]:29500, with a port from 1 to 65535"
    name = r"[\w-]{1,63}(?:\.[\w-]{1,63})*\.?"
    match = re.fullmatch(rf"(?:\[(.+)\]|({name})):(\d{{1,5}})", text, re.ASCII)
    if not match or not 0 < int(match[3]) < 65536:
        raise ValueError(expected)
    if match[1]:
        try:
            ipaddress.IPv6Address(match[1])
        except ValueError:
            raise ValueError(expected) from None
    return Address(match[1] or match[2], int(match[3]))


def _parse_coordinator(text: str) -> Address | ZooKeeperPath:
    if not text.startswith("zk:"):
        return parse_address(text)
    match = re.fullmatch(r"zk://([^/]+)((?:/(?!\.\.?(?:/|$))[^/\s]+)+)/?", text)
    if match and match[2].isascii() and match[2].isprintable():
        with contextlib.suppress(ValueError):
            return ZooKeeperPath(tuple(map(parse_address, match[1].split(","))), match[2])
    raise ValueError("zk://host:port/path, such as zk://zk-a:2181,zk-b:2181/jobs/run7")


def parse_seconds(text: str) -> float:
    try:
        if 0 < float(text) <= _MAX_SECONDS:
            return float(text)
    except ValueError:
        pass
    raise ValueError(f"a number of seconds above 0 and up to {_MAX_SECONDS:.0f}")


def _integer_from(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,18}", text) or int(text) < least:
            raise ValueError(f"a whole number, {least} or more")
        return int(text)

    return parse


parse_rank = _integer_from(0)
parse_count = _integer_from(1)


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(" or ".join(map(repr, choices)))
        return text

    return parse


def _parse_switch(text: str) -> bool:
    return _one_of("0", "1")(text) == "1"


def parse_compression(text: str) -> str | None:
    if text not in (*STATELESS_CODECS, "none"):
        raise ValueError(
            f"{', '.join(STATELESS_CODECS)} or none (the other codecs need the state that "
            "jaxcoll.optax.allreduce_gradients keeps)"
        )
    return None if text == "none" else text


def _parse_name(text: str) -> str:
    if not 0 < len(text) <= MAX_NAME_LENGTH or not text.isprintable():
        raise ValueError(f"a name of 1 to {MAX_NAME_LENGTH} printable characters")
    return text


def _parse_directory(text: str) -> str:
    # "1" would make a directory of that name, when it was meant as a switch.
    if text.lower() in ("", "0", "1", "true", "false", "on", "off", "yes", "no"):
        raise ValueError("the path of a directory, such as /tmp/jaxcoll")
    return os.path.expanduser(text)


def _parse_trace_calls(text: str) -> int:
    with contextlib.suppress(ValueError):
        if parse_count(text) <= _MAX_TRACE_CALLS:
            return int(text)
    raise ValueError(f"a whole number from 1 to {_MAX_TRACE_CALLS}")


def _parse_secret(text: str) -> str:
    if not text:
        raise ValueError("a long random text, such as `openssl rand -hex 32` prints")
    return text


def _parse_port_range(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,5})-([0-9]{1,5})", text)
    if not match or not 0 < int(match[1]) <= int(match[2]) < 65536:
        raise ValueError("first-last, such as 50000-50100, with ports from 1 to 65535")
    return int(match[1]), int(match[2])


def _parse_file(text: str) -> str:
    if not text:
        raise ValueError("the path of a file")
    return os.path.expanduser(text)


def _variable(
    parse: Callable[[str], Any], default: Any = None, *, shared: bool = False, hidden: bool = False
) -> Any:
    metadata = {"parse": parse, "shared": shared}
    return dataclasses.field(default=default, repr=not hidden, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Settings:
    """The field `name` comes from `JAXCOLL_NAME`. A `shared` one must be equal on every rank."""

    coordinator: Address | ZooKeeperPath | None = _variable(_parse_coordinator)  # noqa: RUF009
    """Where the ranks meet: `host:port`, `[IPv6]:port` or `zk://host:port[,host:port]/path`."""
    rank: int | None = _variable(parse_rank)
    """This process, counted from 0. Without it, the launcher or the coordinator assigns one."""
    size: int | None = _variable(parse_count)
    """The number of processes, or of those that begin an elastic job. 1 runs a process alone."""
    elastic: bool = _variable(_parse_switch, False)
    """1 lets workers leave and join."""
    min_size: int = _variable(parse_count, 1)
    """With fewer workers, an elastic job waits. The coordinator's value counts."""
    timeout: float = _variable(parse_seconds, 600.0)
    """Seconds after which a rank that is late for a collective is at fault."""
    start_timeout: float = _variable(parse_seconds, 300.0)
    """Seconds that each step of joining a job may take."""
    heartbeat_timeout: float = _variable(parse_seconds, 5.0)
    """Seconds until an elastic job drops a silent worker. The coordinator's value counts."""
    engine: str = _variable(_one_of("auto", "xla"), "auto", shared=True)
    """`xla` lowers every call to `jax.lax`, which opens Gloo's port to the network."""
    algorithm: str = _variable(_one_of(*ALGORITHMS), "auto", shared=True)
    """`ring`, `tree` or `recursive_doubling` overrides the choice of algorithm."""
    transport: str = _variable(_one_of("auto", "tcp", "ucx"), "auto", shared=True)
    """`tcp`, or `ucx` for RDMA. `auto` takes RDMA if it works between all the hosts."""
    intercept: bool = _variable(_parse_switch, True, shared=True)
    """0 leaves XLA's own collectives to XLA, which opens Gloo's port to the network."""
    compression: str | None = _variable(parse_compression, shared=True)
    """`bf16`, `fp16`, `int8`, `fp8` or `none`: the codec for the gradients of a sharded `jit`."""
    host_id: str | None = _variable(_parse_name)
    """Ranks with equal values count as one host. By default, the host's name and boot ID."""
    rack: str | None = _variable(_parse_name)
    """The name of this host's rack. Set it on every host, or on none."""
    interface: str | None = _variable(_parse_name)
    """The network interface for other hosts. By default, the one towards the coordinator."""
    long_paths: bool | None = _variable(_parse_switch, shared=True)
    """1 or 0: whether to tune TCP for long round trips. By default, it is measured."""
    port_range: tuple[int, int] | None = _variable(_parse_port_range)
    """`first-last`: the ports on which ranks listen for each other. By default, any."""
    job: str | None = _variable(_parse_name)
    """A name that tells this job's workers from another's. By default, the launcher's id.

    Without one, workers that meet through ZooKeeper must agree in their command, directory, code
    and the variables that it names.
    """
    secret: str | None = _variable(_parse_secret, hidden=True)  # Read it with `secret.load`.
    """What a worker must know to join. By default, it is read from the secret's file."""
    secret_file: str | None = _variable(_parse_file)
    """The file that holds the secret, made on first use. By default, `~/.jaxcoll_secret`."""
    bucket_bytes: int | None = _variable(parse_count, shared=True)
    """The size of a bucket of leaves. By default 32 MiB, or 4 MiB between the CPUs of hosts."""
    message_buffer: int = _variable(_integer_from(0), 1 << 30, shared=True)
    """The bytes of messages that a rank holds before it receives them."""
    gpu_wait: bool = _variable(_parse_switch, True)
    """0 lets Python run ahead of a GPU, whose failed results are then NaN and do not raise."""
    cache_dir: str | None = _variable(_parse_directory)
    """Holds the compiled GPU kernels. By default, `jaxcoll` in `XDG_CACHE_HOME` or `~/.cache`."""
    trace: str | None = _variable(_parse_directory)
    """A directory in which each rank saves its recent calls, at a normal exit too."""
    trace_calls: int = _variable(_parse_trace_calls, 4096)
    """How many calls are remembered for each device, up to 1,000,000, at 64 bytes each."""
    launcher: str | None = _variable(_parse_name)
    """Set by `jaxcoll run`: where the coordinator reports which rank failed first."""
    worker: int | None = _variable(parse_rank)
    """Set by `jaxcoll run`: the number before this process's output, which outlasts its rank."""

    @property
    def intercepts(self) -> bool:
        """Whether the engines carry the collectives that XLA would run itself."""
        return self.intercept and self.engine != "xla"

    def check_compression(self) -> None:
        if self.compression is not None and not self.intercepts:
            raise UsageError(
                f"the compression {self.compression} applies to the sums that jaxcoll carries for "
                "XLA, and JAXCOLL_INTERCEPT=0 or JAXCOLL_ENGINE=xla turns that off. Leave one out."
            )

    def shared(self) -> dict[str, Any]:
        """The values that ranks must agree on, by variable."""
        return {
            variable: getattr(self, field.name)
            for variable, field in _FIELDS.items()
            if field.metadata["shared"]
        }

    def with_arguments(self, **arguments: Any) -> "Settings":
        """Overrides fields with those of `init`'s arguments that are not None."""
        parsed = {
            name: _parse(_FIELDS[variable_of(name)], value, f"init({name}={value!r})", "")
            for name, value in arguments.items()
            if value is not None
        }
        return dataclasses.replace(self, **parsed)


def variable_of(field_name: str) -> str:
    return f"JAXCOLL_{field_name.upper()}"


_FIELDS = {variable_of(field.name): field for field in dataclasses.fields(Settings)}


def _parse(field: dataclasses.Field, value: Any, source: str, other_fix: str) -> Any:
    is_switch = isinstance(value, bool) and isinstance(field.default, bool)
    try:
        return field.metadata["parse"](str(int(value) if is_switch else value).strip())
    except ValueError as expected:
        raise UsageError(f"{source} is not valid. Set it to {expected}{other_fix}.") from None


def settings(environ: Mapping[str, str] = os.environ) -> Settings:
    """Reads the environment as it is now."""
    values = {
        field.name: _parse(
            field, text, f"{variable}={text!r}" if field.repr else variable, ", or unset it"
        )
        for variable, field in _FIELDS.items()
        if (text := environ.get(variable)) is not None
    }
    return Settings(**values)
