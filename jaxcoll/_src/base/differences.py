"""The table of who has what, when ranks differ in something that must agree."""

from collections.abc import Iterable, Mapping, Sequence

from jaxcoll._src.base.errors import tag
from jaxcoll._src.base.naming import name_ranks

# The facts of a job with no name, which tell it from another with the same command.
FILES, VARIABLES = "the program's files", "the program's variables"
_MAX_VALUES = 8


def table(facts: Sequence[Mapping[str, str]], hosts: Sequence[str]) -> str | None:
    """Both are by rank. A rank that lacks a fact, as NCCL's version, has no use for it."""
    holders: dict[str, dict[str, list[int]]] = {}
    for rank, own in enumerate(facts):
        for name, value in own.items():
            holders.setdefault(name, {}).setdefault(value, []).append(rank)
    differing = [name for name, values in holders.items() if len(values) > 1]
    if not differing:
        return None
    rows = []
    at_fault: list[int] = []
    for name in differing:
        values = list(holders[name].items())
        at_fault += dissenters(holders[name].values())
        rows += [(name, value, name_ranks(ranks, hosts)) for value, ranks in values[:_MAX_VALUES]]
        if rest := len(values[_MAX_VALUES:]):
            rows.append((name, "...", f"{rest} more values"))
    names, texts = (max(len(row[column]) for row in rows) for column in range(2))
    body = "".join(f"  {name:{names}}  {value:{texts}}  {who}\n" for name, value, who in rows)
    fix = "Install the same versions, and set the same variables, for every rank."
    if FILES in differing or VARIABLES in differing:
        fix = (
            "They may be of different jobs, since they have no JAXCOLL_JOB. Set it to one name for "
            "all workers of a job, and to another for each other job."
        )
    return f"the ranks differ in {', '.join(differing)}.\n{body}{fix}{tag('mismatch', at_fault)}"


def dissenters(parties: Iterable[Sequence[int]]) -> list[int]:
    """All who are not in a clear majority."""
    ordered = sorted(parties, key=len, reverse=True)
    has_majority = len(ordered) > 1 and len(ordered[0]) > len(ordered[1])
    return [rank for party in ordered[has_majority:] for rank in party]
