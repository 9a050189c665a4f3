"""The coordinator's records of a worker, and of one set of members."""

import dataclasses
import math

from jaxcoll._src.base.naming import name_ranks
from jaxcoll._src.runtime.elastic.messages import Hello, Mark, Ready, Vote

_MAX_NEWS = 16


@dataclasses.dataclass(eq=False)
class Worker:
    id: int
    heard_at: float
    hello: Hello | None = None  # None for a member of which we know only from the record.
    ready: Ready | None = None  # Set while it waits for a generation.
    ready_at: float = 0.0
    is_founder: bool = False
    is_silent: bool = False
    is_reconnecting: bool = False
    has_left: bool = False
    has_stepped: bool = False  # Then its program is the job's.
    first_state: int | None = None  # Its checksum.
    cut_from: set[int] = dataclasses.field(default_factory=set)
    times_barred: int = 0
    barred_until: float = 0.0

    @property
    def host(self) -> str:
        return self.hello.host if self.hello else "another host"

    @property
    def is_present(self) -> bool:
        return not (self.is_silent or self.has_left)

    def holds(self, mark: Mark | None) -> bool:
        ready = self.ready
        return mark is not None and ready is not None and mark in (ready.mark, ready.candidate)


@dataclasses.dataclass(eq=False)
class Generation:
    number: int
    workers: list[Worker]  # By rank.
    votes: dict[int, Vote] = dataclasses.field(default_factory=dict)
    raised: dict[int, str] = dataclasses.field(default_factory=dict)  # How, by rank.
    excused: set[Worker] = dataclasses.field(default_factory=set)  # Nobody waits for them.
    news: list[str] = dataclasses.field(default_factory=list)  # Why it ends.
    is_over: bool = False
    is_transferring: bool = False  # In its first round, if a member lacks the state.
    fault: str = ""  # That a member has reported, if that ended it.
    deadline: float = math.inf  # For the last vote, or once it is over, for the last to be ready.
    cut_deadline: float = math.inf  # For the other reports of links that are cut.

    def __post_init__(self) -> None:
        self.ranks = {worker: rank for rank, worker in enumerate(self.workers)}
        self.hosts = [worker.host for worker in self.workers]

    def add_news(self, sentence: str) -> None:
        if len(self.news) >= _MAX_NEWS:
            self.news[_MAX_NEWS:] = ["More members have gone."]
        elif sentence not in self.news:
            self.news.append(sentence)

    def name(self, *ranks: int) -> str:
        return name_ranks(ranks, self.hosts)
