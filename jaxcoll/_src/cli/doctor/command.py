"""The command line and the report of `jaxcoll doctor`."""

import argparse
import asyncio
import socket
from collections.abc import Sequence
from typing import NoReturn

from jaxcoll._src.base.errors import UsageError
from jaxcoll._src.cli.doctor import findings, kernels
from jaxcoll._src.cli.doctor.collect import Diagnostics, HostFacts, Link, collect
from jaxcoll._src.cli.run import environment, fleet
from jaxcoll._src.cli.run.hosts import Host

_MAX_LINKS_SHOWN = 56  # Those of eight hosts.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. For example: jaxcoll doctor -H host1,host2")


def main(argv: list[str]) -> int:
    parser = _Parser(
        prog="jaxcoll doctor",
        description="Checks this host, or the listed ones and the network between them: logins, "
        "versions, devices, shared memory and interfaces. It gives a fix for each finding.",
        epilog="The status is 1 if there is a problem that a job would fail on. Bandwidths are "
        "those of one TCP stream from Python, so a fast network does better.",
        allow_abbrev=False,
    )
    fleet.add_arguments(parser)
    parser.add_argument(
        "--compile-for",
        metavar="sm_NN",
        type=kernels.parse_architecture,
        help="only compile the GPU's kernels for this architecture, here. It needs no GPU.",
    )
    options = parser.parse_args(argv)
    if options.compile_for is not None:
        if fleet.listed_hosts(options):
            raise UsageError("--compile-for checks this host only. Leave out the list of hosts.")
        exports = environment.parse_exports(options.exports)
        return kernels.check(options.compile_for, environment.settings(exports))
    hosts = fleet.listed_hosts(options) or [Host(socket.gethostname())]
    ssh, exports = fleet.parse_ssh(options.ssh), environment.parse_exports(options.exports)
    settings = environment.settings(exports)

    async def collect_from_hosts() -> Diagnostics:
        async with fleet.Fleet(ssh, exports, settings) as agents:
            return await collect(agents, hosts, settings.start_timeout)

    diagnostics = asyncio.run(collect_from_hosts())
    wants_rdma = len(hosts) > 1 and settings.engine != "xla" and settings.transport != "tcp"
    found = findings.diagnose(diagnostics, wants_rdma=wants_rdma)
    print(report(diagnostics, found).encode(errors="backslashreplace").decode())
    return int(any(finding.is_problem for finding in found))


def report(diagnostics: Diagnostics, found: Sequence[findings.Finding]) -> str:
    versions = [
        [str(facts.host), *(facts.values.get(name) or "-" for name in findings.VERSIONS)]
        for facts in diagnostics.hosts
    ]
    problems = sum(finding.is_problem for finding in found)
    sections = [
        _table(["host", *findings.VERSIONS], versions),
        _table(
            ["host", "devices", "cores", "shared memory", "interface", "MTU", "other addresses"],
            [_resources(facts) for facts in diagnostics.hosts],
        ),
        _links(diagnostics.links),
        *(f"jaxcoll: {'problem' if f.is_problem else 'warning'}: {f.text}" for f in found),
        f"{_count(problems, 'problem')}, {_count(len(found) - problems, 'warning')}.",
    ]
    return "\n\n".join(filter(None, sections))


def _resources(facts: HostFacts) -> list[str]:
    devices, interface = facts.values.get("devices"), facts.values.get("interface")
    return [
        str(facts.host),
        f"{devices['count']} x {devices['kind']}" if devices else "-",
        str(facts.values.get("cores", "-")),
        "works" if facts.values.get("shared memory") else "-",
        f"{interface['name']} ({interface['address']})" if interface else "-",
        str(interface["mtu"]) if interface else "-",
        (interface and ", ".join(interface["others"])) or "-",
    ]


def _links(links: Sequence[Link]) -> str:
    shown, note = links, ""
    if len(links) > _MAX_LINKS_SHOWN:
        shown = sorted(links, key=lambda link: link.bits_per_second)[:_MAX_LINKS_SHOWN]
        note = f"\nThese are the slowest {len(shown)} of {len(links)} links."
    rows = [
        [str(link.source), str(link.target), "unreachable", "-"]
        if link.obstacle
        else [
            str(link.source),
            str(link.target),
            f"{link.round_trip * 1e6:.0f} us",
            findings.show_rate(link.bits_per_second),
        ]
        for link in shown
    ]
    return _table(["from", "to", "round trip", "bandwidth"], rows) + note


def _table(header: list[str], rows: list[list[str]]) -> str:
    if not rows:
        return ""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
