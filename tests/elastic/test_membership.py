"""The coordinator's rules, with no sockets and a clock of the test's, and its parser."""

import collections
import json
import random

import pytest

from jaxcoll._src.base.config import Settings
from jaxcoll._src.base.errors import JobError
from jaxcoll._src.runtime.elastic import messages as m
from jaxcoll._src.runtime.elastic.generation import Worker
from jaxcoll._src.runtime.elastic.membership import Membership
from jaxcoll._src.runtime.elastic.messages import Mark


class Job:
    def __init__(self, size=3, record=None, **settings):
        self.heard = collections.defaultdict(list)
        self.records, self.now, self.is_fenced = [], 0.0, False
        self.membership = Membership(self, Settings(size=size, **settings), 0.0, record, 10.0)

    def send(self, workers, message):
        assert m.decode(m.encode(message)) == message
        for id in workers:
            self.heard[id].append(message)

    def hang_up(self, worker):
        self.heard[worker].append("the end of the connection")

    def begin(self, record, hosts):
        if self.is_fenced:
            raise JobError("another coordinator has taken over the job.")
        self.records.append(record)

    def report(self, words):
        pass

    def say(self, id, message):
        self.membership.hear(id)
        self.membership.handle(id, message)

    def come(self, id, mark=None, candidate=None, instance=""):
        self.say(id, m.Hello("", instance, f"host{id}", f"host{id}", "", None, None, {}))
        self.ready(id, mark, candidate)

    def ready(self, id, mark=None, candidate=None, fault=""):
        self.say(id, m.Ready(1, mark, candidate, fault))

    def vote(self, ids, mark):
        for id in ids:
            self.say(id, m.Vote(self.records[-1].generation, mark, False, False))

    def wait(self, seconds, alive):
        for _ in range(int(seconds * 2)):
            self.now += 0.5
            self.membership.advance(self.now)
            for id in alive:
                self.membership.hear(id)
            self.membership.tick()

    def last(self, id):
        return self.heard[id][-1]


FIRST, SECOND = Mark(0, 1, 1), Mark(0, 1, 2)


def running(size=3, **settings):
    job = Job(size, **settings)
    for id in range(size):
        job.come(id)
    for steps in (0, 1):
        job.vote(range(size), Mark(0, 1, steps))
    assert job.last(0) == m.Commit(FIRST, False, False)
    return job


def test_a_large_job_that_loses_half_its_members_costs_linear_work_and_a_short_text(monkeypatch):
    def looks_at_workers(size):
        looks = collections.Counter()

        def look(worker, name):
            looks[size] += 1
            return object.__getattribute__(worker, name)

        monkeypatch.setattr(Worker, "__getattribute__", look)
        job, survivors = Job(size), range(0, size, 2)
        with job.membership.batch():
            for id in range(size):
                job.come(id)
        with job.membership.batch():
            job.vote(range(size), FIRST)
        with job.membership.batch():
            for id in range(1, size, 2):
                job.membership.disconnect(id)
            job.vote(survivors, SECOND)
            for id in survivors:
                job.ready(id, FIRST, SECOND)
        assert set(job.last(0).workers) == set(survivors) and len(job.last(0).news) < 600
        assert [type(message) for message in job.heard[0]].count(m.Abort) == 1
        return looks[size]

    assert looks_at_workers(512) <= 9 * looks_at_workers(64)


def test_a_newcomer_that_must_first_warm_up_ends_no_generation_in_a_batch():
    job = running(2)
    with job.membership.batch():
        job.say(7, m.Hello("", "", "new", "new", "", None, None, {}))
        job.say(7, m.Ready(0, None, None, ""))
        job.vote([0, 1], SECOND)
    assert job.last(0) == m.Commit(SECOND, False, False)


def test_a_worker_beyond_the_coordinators_open_files_is_told_so():
    job = Job()
    job.membership = Membership(job, Settings(size=3), 0.0, max_workers=2)
    for id in range(3):
        job.come(id)
    assert "files for only 2 workers. Raise the hard limit" in job.last(2).text


def test_a_step_that_lacks_one_vote_takes_effect_nowhere():
    job = running()
    job.vote([0, 1], SECOND)
    job.membership.disconnect(2)
    job.say(2, m.Vote(0, SECOND, False, False))
    for id in (0, 1):
        job.ready(id, FIRST, SECOND)
    assert not any(isinstance(x, m.Commit) and x.mark == SECOND for x in job.heard[0])
    assert (job.last(0).workers, job.last(0).mark) == ([0, 1], FIRST)


def test_a_worker_that_missed_a_commit_holds_the_state_and_one_that_slept_does_not():
    job = running()
    job.wait(6, alive=[0, 1])
    for id in (0, 1):
        job.ready(id, FIRST)
    later = Mark(1, 1, 2)
    job.vote([0, 1], FIRST)
    job.vote([0, 1], later)
    job.ready(2, FIRST)
    job.come(0, FIRST, later)
    job.ready(1, later)
    assert (job.last(2).workers, job.last(2).holders) == ([0, 1, 2], [0, 1])


def test_a_stale_state_is_never_taken_up():
    job = running(2)
    job.wait(6, alive=[0])
    job.ready(0, FIRST)
    job.vote([0], Mark(1, 1, 2))
    job.ready(1, FIRST)
    job.membership.disconnect(0)
    assert job.last(1).is_failure and "no worker that holds the job's state" in job.last(1).text


def test_a_job_whose_members_were_all_silent_goes_on():
    job = running(2, min_size=2)
    job.wait(60, alive=[])
    for id in (0, 1):
        job.ready(id, FIRST)
    assert job.last(0).holders == [0, 1]


def test_a_rank_that_is_alive_has_the_whole_timeout_to_vote():
    job = running()
    job.vote([0, 1], SECOND)
    job.wait(599, alive=range(3))
    assert isinstance(job.last(0), m.Commit)
    job.wait(2, alive=range(3))
    assert "rank 2 (host2) is 600 s late" in job.last(0).text
    for id in (0, 1):
        job.ready(id, FIRST)
    assert job.last(0).workers == [0, 1]


def test_a_transfer_may_take_any_time_but_its_receivers_must_then_vote():
    job = running(2)
    for id in (2, 3):
        job.come(id)
    job.vote([0, 1], SECOND)
    for id in (0, 1):
        job.ready(id, SECOND)
    job.vote([1], SECOND)
    job.wait(700, alive=range(4))
    assert job.last(0).workers == [0, 1, 2, 3]
    job.vote([0], SECOND)
    job.wait(601, alive=range(4))
    assert "is 600 s late" in job.last(0).text


def test_a_rank_for_which_a_call_has_timed_out_is_not_waited_for_again():
    job = running()
    for id in (0, 1):
        job.ready(id, FIRST, fault="allreduce #2 has waited 600 s. [kind=timeout ranks=2]")
    assert job.last(0).workers == [0, 1]


def test_a_worker_may_return_after_any_silence():
    job = running()
    job.wait(400, alive=[0, 1])
    assert job.last(2) == "the end of the connection"
    job.come(2, FIRST)
    for id in (0, 1):
        job.ready(id, FIRST)
    assert job.last(2).workers == [0, 1, 2]


@pytest.mark.parametrize(("started", "answer"), [(None, m.Abort), (0, m.Commit)])
def test_a_goodbye_aborts_a_generation_only_while_that_starts(started, answer):
    job = running()
    job.say(2, m.Goodbye("got SIGTERM", False, started))
    assert isinstance(job.last(0), answer)


def test_founders_do_not_wait_for_one_that_has_died():
    job = Job(3)
    job.come(0)
    job.membership.disconnect(0)
    job.come(1)
    assert not job.records
    job.come(2)
    assert job.last(1).workers == [1, 2]


def founded(checksums):
    """Rank 0 has yet to give its state. A worker with no checksum has not reached run()."""
    job = Job(len(checksums))
    for id in range(len(checksums)):
        job.come(id)
    for id, checksum in enumerate(checksums):
        if checksum is not None:
            job.say(id, m.FirstState(checksum))
    return job


@pytest.mark.parametrize("raises", [False, True])
@pytest.mark.parametrize("checksums", [(1, 2, 2), (None, 2, 2), (None, None, None), (1, 2, 1)])
def test_only_an_equal_state_stands_in_for_that_of_rank_0(checksums, raises):
    job = founded(checksums)
    job.say(0, m.Goodbye("raised", True, 0)) if raises else job.membership.disconnect(0)
    for id in (1, 2):
        job.ready(id)
    if checksums == (1, 2, 1):
        assert job.last(1).workers == [2, 1]
    else:
        assert job.last(1).is_failure and "before it had given" in job.last(1).text


def test_a_worker_that_has_received_the_first_state_passes_it_on():
    job, mark = founded([1, 2, 2]), Mark(0, 1, 0)
    job.vote([2], mark)
    job.membership.disconnect(0)
    job.ready(1)
    job.ready(2, None, mark)
    assert (job.last(1).workers, job.last(1).holders, job.last(1).mark) == ([2, 1], [0], mark)


@pytest.mark.parametrize("has_new_coordinator", [False, True])
def test_the_job_waits_for_a_silent_rank_0_that_has_the_first_state(has_new_coordinator):
    job = Job(None, m.Record("old", 0, [0, 1], None, 1)) if has_new_coordinator else founded([1, 2])
    job.come(1)
    job.come(9)
    job.wait(60, alive=[1, 9])
    assert not any(record.generation for record in job.records)
    job.come(0)
    assert job.last(1).workers == [0, 1, 9]


@pytest.mark.parametrize("fate", ["is replaced", "dies", "never comes"])
def test_a_founder_on_another_host_does_not_take_the_place_of_rank_0(fate):
    def come(id, host, rank):
        job.say(id, m.Hello("", "", host, host, "", rank, None, {}))
        job.ready(id)

    job = Job(2)
    if fate != "never comes":
        come(0, "z", 0)
        job.membership.disconnect(0)
    come(1, "a", 1)
    if fate == "is replaced":
        come(2, "z", None)
        assert job.last(1).workers == [2, 1]
    else:
        job.wait(301, alive=[1])
        assert not job.records and "rank 0 has not come" in job.last(1).text


def test_the_end_that_most_cut_links_share_is_left_out_until_it_reaches_the_rest():
    job = running()
    job.say(1, m.Unreachable(0, [0]))
    job.say(2, m.Unreachable(0, [0]))
    job.wait(2, alive=range(3))
    for id in range(3):
        job.ready(id, FIRST)
    assert job.last(0) == m.Barred([1, 2]) and job.last(1).workers == [1, 2]
    for peer in (1, 2):
        job.say(0, m.Reached(peer))
        job.vote([1, 2], Mark(1, 1, 1 + peer))
        assert job.last(1).is_last == (peer == 2)


@pytest.mark.parametrize(
    ("tag", "tries", "members"),
    [("[kind=error ranks=1]", 3, [0, 2]), ("[kind=error]", 3, None), ("[kind=mismatch]", 1, None)],
)
def test_a_fault_that_recurs_does_not_loop(tag, tries, members):
    job = running()
    for _ in range(tries):
        assert len(job.records[-1].workers) == 3 and job.membership.end is None
        for id in range(3):
            job.ready(id, FIRST, fault=f"it broke. {tag}")
    assert job.last(1).is_failure and "it broke" in job.last(1).text
    assert getattr(job.last(0), "workers", None) == members


RECORD = m.Record("old", 0, [0, 1, 2], Mark(0, 1, 0), 1)


@pytest.mark.parametrize("heard", [FIRST, SECOND])
def test_a_new_coordinator_decides_a_step_in_doubt_as_the_old_one_did(heard):
    job = Job(None, RECORD)
    job.come(9)
    job.come(0, FIRST, SECOND, "old")
    job.come(1, heard, SECOND, "old")
    assert not job.records
    job.wait(6, alive=[0, 1, 9])
    start = job.last(0)
    assert (start.generation, start.mark) == (1, heard)
    assert (start.workers, start.holders) == ([0, 1, 9], [0, 1])


def test_a_new_coordinator_takes_the_versions_from_a_member():
    job = Job(None, RECORD)
    job.say(9, m.Hello("", "", "host9", "host9", "", None, None, {"jax": "2"}))
    job.say(0, m.Hello("", "old", "host0", "host0", "", None, None, {"jax": "1"}))
    assert isinstance(job.last(0), m.Welcome) and "differ in jax" in job.last(9).text


def test_the_record_of_a_dead_job_admits_no_stale_worker_but_allows_a_new_job():
    job = Job(2, RECORD)
    job.come(7, RECORD.mark, instance="old")  # The members may have gone far beyond.
    job.wait(20, alive=[7])
    assert not job.records
    job.come(8)
    job.wait(1, alive=[7, 8])
    assert not job.records
    job.come(9)
    assert job.last(8).workers == [8, 9] and job.last(8).mark is None
    assert job.last(7).is_failure


def test_a_coordinator_that_has_been_replaced_starts_no_generation():
    job = running(2)
    job.is_fenced = True
    job.membership.disconnect(1)
    with pytest.raises(JobError):
        job.ready(0, FIRST)
    assert isinstance(job.last(0), m.Abort)


def test_no_line_breaks_the_parser_or_the_coordinator():
    rng = random.Random(0)
    odd = [None, True, -1, 0, 1, 2, 2**64, 0.5, float("nan"), "", "\x1b[2J", "x" * 5000, [], {}]
    odd += [[0, 1, 1], [0, 1, 2], [[]], [7] * 5000, {"a": 1}, "x [kind=mismatch ranks=0-9]"]
    hello = m.Hello("", "", "host", "host", "", 0, 3, {"jax": "1"})
    samples = [hello, m.Ready(1, FIRST, SECOND, ""), m.Vote(0, SECOND, False, False), RECORD]
    samples += [m.Unreachable(0, [1]), m.Reached(1)]
    samples += [m.Goodbye("left", True, 0), m.Reconnecting(), m.Ready(0, None, None, "")]
    samples += [m.FirstState(1), m.Ready(1, None, FIRST, "")]
    outcomes = collections.Counter()
    for _ in range(300):
        job = running()
        for _ in range(30):
            name, fields = json.loads(m.encode(rng.choice(samples)))
            if "generation" in fields:
                fields["generation"] = job.records[-1].generation
            if fields and rng.random() < 0.4:
                fields[rng.choice(list(fields))] = rng.choice(odd)
            line = bytearray(json.dumps([name, fields]).encode())
            if rng.random() < 0.1:
                line[rng.randrange(len(line))] = rng.randrange(256)
            id = rng.randrange(5)
            try:
                for message in m.Reader().feed(bytes(line) + b"\n"):
                    job.say(id, message)
                outcomes["taken"] += 1
            except m.Malformed:
                job.membership.disconnect(id)
                outcomes["refused"] += 1
            job.wait(rng.choice([0, 0, 0, 2]), alive=rng.sample(range(5), 4))
    assert min(outcomes["taken"], outcomes["refused"]) > 1000


def test_the_reader_takes_heartbeats_anywhere_and_no_endless_line():
    line, reader = m.encode(RECORD), m.Reader()
    assert [x for byte in line * 2 for x in reader.feed(bytes([byte, 0]))] == [RECORD] * 2
    for flood in (b"[" * 100_000 + b"\n", b"x" * (m.MAX_LINE_BYTES + 1)):
        with pytest.raises(m.Malformed):
            m.Reader().feed(flood)
