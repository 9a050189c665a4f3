"""Connects to hosts, and hangs up on all of them however we end."""

import argparse
import asyncio
import contextlib
import os
import resource
import shlex
import socket
import subprocess
from collections.abc import Awaitable, Iterable, Sequence
from typing import Any

from jaxcoll._src.base.config import Address, Settings
from jaxcoll._src.base.errors import JobError, UsageError
from jaxcoll._src.cli.run import agent, environment, hostfile, ports, ssh
from jaxcoll._src.cli.run.connection import Connection, HostError
from jaxcoll._src.cli.run.hosts import Host
from jaxcoll._src.cli.run.process_group import ProcessGroup
from jaxcoll._src.runtime.network import interfaces, protocol

_LOGINS_AT_ONCE = 9  # By default, a jump host's sshd starts to drop them at ten.
_FILES_PER_HOST = 3
_MAX_HOSTS_SHOWN = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "-H",
        "--hosts",
        action="append",
        help="hosts and their slots, as in host1:2,host2:2 (default: this host)",
    )
    where.add_argument("--hostfile", metavar="FILE", help="lines such as: host1 slots=2 rack=a")
    parser.add_argument(
        "--ssh",
        default="ssh",
        metavar="COMMAND",
        help="replaces ssh, as in 'ssh -p 2222 -i my_key'",
    )
    parser.add_argument(
        "-x",
        action="append",
        default=[],
        metavar="NAME[=VALUE]",
        dest="exports",
        help="a further variable to carry to the other hosts",
    )


def listed_hosts(options: argparse.Namespace) -> list[Host] | None:
    if options.hostfile is not None:
        listed = hostfile.read_file(options.hostfile)
    elif options.hosts:
        listed = hostfile.parse_list(",".join(options.hosts))
    else:
        return None
    rackless = [str(host) for host in listed if host.rack is None]
    if 0 < len(rackless) < len(listed):
        raise UsageError(
            f"no rack is given for {name_hosts(rackless)}. Give every host a rack=NAME, or none."
        )
    return listed


def is_this_host(host: Host) -> bool:
    if host.user is not None or host.port is not None:
        return False
    if host.name.lower() in ("localhost", socket.gethostname().lower()):
        return True
    route = interfaces.route_to(host.name)  # The way to an address of ours starts at that address.
    return route is not None and (route[0] == route[1] or protocol.plain_ip(route[1]).is_loopback)


def parse_ssh(text: str) -> list[str]:
    try:
        words = [os.path.expanduser(word) for word in shlex.split(text)]
    except ValueError:
        words = []
    if not words:
        raise UsageError(f"--ssh {text!r} is no command. Write it as in --ssh 'ssh -p 2222'.")
    return words


class Fleet(contextlib.AsyncExitStack):
    def __init__(
        self,
        program: list[str],
        exports: dict[str, str],
        settings: Settings,
        silence_limit: float | None = None,
    ) -> None:
        """`program` is ssh, or what the user has put in its place."""
        super().__init__()
        self._ssh, self._exports, self._settings = program, exports, settings
        self._silence_limit = silence_limit or protocol.silence_limit(settings.timeout)
        self._directory = environment.directory()
        self._group = self.enter_context(ProcessGroup())
        self._connections: list[Connection] = []
        self.push_async_callback(lambda: asyncio.gather(*(c.close() for c in self._connections)))
        self._logins = asyncio.Semaphore(_LOGINS_AT_ONCE)

    async def connect(self, host: Host, standard_input: int | None = None) -> Connection:
        """An agent on this host inherits the file `standard_input`."""
        remote = not await asyncio.to_thread(is_this_host, host)
        async with self._logins:
            process = self._spawn(host, remote, standard_input)
            login = shlex.join(ssh.login(self._ssh, host)) if remote else None
            connection = Connection(host, process, login, self._settings.start_timeout)
            self._connections.append(connection)
            await connection.open(self._silence_limit)
        variables = environment.variables(self._exports, remote=remote)
        await connection.ask(
            agent.enter,
            directory=environment.portable(self._directory),
            environment={name: environment.portable(value) for name, value in variables.items()},
        )
        return connection

    def _spawn(self, host: Host, remote: bool, standard_input: int | None) -> subprocess.Popen:
        command, variables = ["/bin/sh"], None
        if remote:
            command = ssh.command(self._ssh, host, self._settings.start_timeout)
            variables = ssh.variables()
        _allow_files(_FILES_PER_HOST * len(self._connections) + 256)
        try:
            return self._group.start(
                command,
                env=variables,
                pass_fds=[] if remote or standard_input is None else [standard_input],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )
        except OSError as error:
            cause = f"could not start {command[0]}: {error.strerror}. Check it, and `ulimit -a`."
            raise HostError(host, cause) from None


async def gather(work: Iterable[Awaitable[Any]]) -> tuple[list[Any], list[HostError]]:
    """The results of the hosts that succeeded, and the errors of the others."""
    outcomes = await asyncio.gather(*work, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BaseException) and not isinstance(outcome, HostError):
            raise outcome
    errors = [outcome for outcome in outcomes if isinstance(outcome, HostError)]
    return [outcome for outcome in outcomes if not isinstance(outcome, HostError)], errors


async def on_all(work: Iterable[Awaitable[Any]]) -> list[Any]:
    results, errors = await gather(work)
    if errors:
        raise JobError(describe(errors))
    return results


def describe(errors: Sequence[HostError]) -> str:
    """One line for each cause, with the hosts that have it."""
    by_cause: dict[str, list[str]] = {}
    for error in errors:
        by_cause.setdefault(error.cause, []).append(str(error.host))
    return "\njaxcoll: ".join(
        cause if names == ["localhost"] else f"{name_hosts(names)}: {cause}"
        for cause, names in by_cause.items()
    )


def name_hosts(names: Sequence[str]) -> str:
    rest = len(names) - _MAX_HOSTS_SHOWN
    return ", ".join(names[:_MAX_HOSTS_SHOWN]) + (f" and {rest} more" if rest > 0 else "")


async def reserve_coordinator(
    connections: Sequence[Connection], port: int, *, public: bool = False
) -> Address:
    """A port on the first host, at an address to which every other host has connected.

    With no other host it is on loopback, unless it must be `public` for hosts that come later.
    """
    first, *others = connections
    others = [other for other in others if other.remote or first.remote]
    port = await first.ask(ports.reserve, port=port, public=public or bool(others))
    if not (public or others):
        return Address(protocol.LOOPBACK, port)
    peer = (others or [first])[0].host.name
    addresses = await first.ask(ports.addresses, name=first.host.name, peer=peer)
    probe = {"port": port, "key": os.urandom(32).hex()}
    await first.ask(ports.answer_probes, **probe)
    rows = []
    for address in addresses:
        obstacles = await on_all(c.ask(ports.obstacle, address=address, **probe) for c in others)
        if not any(obstacles):
            first.channel.send("stop serving")
            return Address(address, port)
        for obstacle in filter(None, dict.fromkeys(obstacles)):
            names = [
                str(c.host) for c, its in zip(others, obstacles, strict=True) if its == obstacle
            ]
            rows.append(f"  {name_hosts(names)} to {Address(address, port)}: {obstacle}\n")
    raise JobError(
        f"{first.host}, the host of rank 0, has no address that all the others can reach.\n"
        f"{''.join(rows)}Allow TCP between the hosts in their firewalls, and run `jaxcoll doctor` "
        "with the same hosts."
    )


def _allow_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(count, hard), hard))
