"""Real jobs: when ranks save their recent calls, and what `jaxcoll trace` makes of them."""

import json
import os
import re
import signal
import stat
import subprocess

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

import forks
import jaxcoll
import jobs
from jaxcoll.__main__ import main
from jaxcoll._src.cli.trace import records
from jobs import wait_until

PRELUDE = """
import os, pathlib, signal, sys, time, jax, numpy as np, jaxcoll
from jax.sharding import PartitionSpec as P
from jobs import wait_until
rank, x = int(os.environ["JAXCOLL_RANK"]), np.ones(250, "f4")
"""


def trace(capsys, *arguments):
    assert main(["trace", *map(str, arguments)]) == 0
    return capsys.readouterr().out


def line_of(script, text):
    (number,) = [number for number, line in enumerate(script.split("\n"), 1) if text in line]
    return f"script.py:{number}"


def test_the_timeline_of_a_job_with_a_slow_rank(tmp_path, capsys, monkeypatch):
    script = f"""{PRELUDE}
os.environ["JAXCOLL_HOST_ID"] = 'a "host"\\\\'
jaxcoll.init()

@jax.jit
@jax.shard_map(mesh=jaxcoll.mesh(), in_specs=P(), out_specs=P("data"), check_vma=False)
def step(x):
    x = jaxcoll.allreduce(x, "data", compression="int8")
    return jaxcoll.reduce_scatter(x[:240], "data", tiled=True)

x = jaxcoll.replicate(x, jaxcoll.mesh())
for turn in range(8):  # The first three, with their compiling, are forgotten.
    pathlib.Path(f"turn {{turn}} rank {{rank}}").touch()
    if rank == 1:
        wait_until(lambda: len(list(pathlib.Path().glob(f"turn {{turn}} *"))) == 3, "the others")
        time.sleep(0.2 * (turn >= 3))
    step(x).block_until_ready()

for turn in range(10):
    jaxcoll.allgather(np.int8(1))
"""
    variables = {"JAXCOLL_TRACE": tmp_path / "new/place", "JAXCOLL_TRACE_CALLS": 10}
    job = forks.run_job(script, 3, env=variables).assert_ok()
    assert not any("jaxcoll" in rank.stderr for rank in job), job
    (directory,) = variables["JAXCOLL_TRACE"].iterdir()

    monkeypatch.setenv("JAXCOLL_TRACE", str(variables["JAXCOLL_TRACE"]))
    output = trace(capsys)
    source = line_of(script, 'int8")')
    assert "20 calls, from 3 of 3 ranks" in output and "did not finish" not in output
    assert re.search(rf"allreduce int8 +{source} +5 +5 kB .* rank 1\n", output), output
    assert re.search(r"reduce_scatter +\S+ +5 +4.8 kB ", output), output
    assert re.search(r"allgather +\S+ +10 +10 B ", output), output

    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in directory.iterdir()}
    names = ["rank-0.jsonl", "rank-1.jsonl", "rank-2.jsonl", "perfetto.json"]
    assert modes == dict.fromkeys(names, 0o600) and stat.S_IMODE(directory.stat().st_mode) == 0o700
    events = json.loads((directory / "perfetto.json").read_text())["traceEvents"]
    ranks = [event["args"]["name"] for event in events if event["name"] == "process_name"]
    assert ranks == [f'rank {rank} (a "host"\\)' for rank in range(3)]
    sums = [event for event in events if event["name"] == "allreduce"]
    assert sorted(event["args"]["number"] for event in sums) == sorted([7, 9, 11, 13, 15] * 3)
    for number in (7, 9, 11, 13, 15):
        sides = [event for event in sums if event["args"]["number"] == number]
        # If the counter's ticks were not turned into one clock, the sides would not overlap.
        assert max(side["ts"] for side in sides) < min(side["ts"] + side["dur"] for side in sides)
    assert max(event["dur"] for event in events if event["name"] == "waits for rank 1") > 1e5


def test_signals_save_the_calls_of_a_blocked_rank_and_still_reach_the_program(tmp_path, capsys):
    script = f"""{PRELUDE}
import ctypes

def address_of_handler(number):
    action = (ctypes.c_void_p * 32)()
    ctypes.CDLL(None).sigaction(number, None, action)
    return action[0]

def listen():
    signal.signal(signal.SIGUSR2, lambda *_: print("my SIGUSR2"))
    leave = sys.exit if rank == 2 else os._exit  # The first saves the record once more.
    signal.signal(signal.SIGTERM, lambda *_: print("my SIGTERM") or leave(7))

if rank == 0:
    listen()
jaxcoll.init()
if rank == 1:
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if (child := os.fork()) == 0:
        signal.raise_signal(signal.SIGUSR2)
        signal.raise_signal(signal.SIGTERM)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == signal.SIGTERM
if rank == 2:
    ours = address_of_handler(signal.SIGTERM)
    listen()
    wait_until(lambda: address_of_handler(signal.SIGTERM) == ours, "jaxcoll to see the handler")
    wait_until(lambda: address_of_handler(signal.SIGUSR2) == ours, "jaxcoll to see the handler")

jaxcoll.allreduce(x).block_until_ready()
print("ready")
if rank == 2:
    wait_until(pathlib.Path("go").exists, "the test")
jaxcoll.allreduce(x, op="max").block_until_ready()
print("through")
time.sleep(100)
"""
    with forks.Job(script, 3, env={"TMPDIR": tmp_path}) as job:
        processes = [job.start(rank) for rank in range(3)]
        for rank in range(3):
            job.wait_for_output(rank, "ready")
        assert not list(tmp_path.glob("jaxcoll-*"))

        def ask(rank):
            before = job.results()[rank].stderr
            processes[rank].send_signal(signal.SIGUSR2)
            wait_until(lambda: job.results()[rank].stderr != before, "a record")
            directory = re.findall(r"jaxcoll trace (.*)", job.results()[rank].stderr)[-1]
            return records.read(tmp_path / directory / f"rank-{rank}.jsonl")

        for rank in (0, 1):
            wait_until(lambda rank=rank: len(ask(rank).calls) == 2, "the second call")
        ask(2)
        output = trace(capsys, tmp_path)
        source = line_of(script, '"max"')
        assert re.search(
            r"allreduce #2 did not finish:\n"
            rf"  rank 0 .*, rank 1 .*: running, allreduce max float32 of 1,000 bytes at {source}\n"
            r"  rank 2 \(.*\): had not begun it\n",
            output,
        ), output

        (job.directory / "go").touch()
        for rank in range(3):
            job.wait_for_output(rank, "through")
        for process in processes:
            process.send_signal(signal.SIGTERM)
        results = job.wait()
    assert results.returncodes == [7, -signal.SIGTERM, 7], results
    assert ["my SIGUSR2" in rank.stdout for rank in results] == [True, False, True]
    output = trace(capsys, tmp_path)
    assert re.search("saved at SIGTERM: rank 0.*rank 1.*rank 2", output), output
    assert "did not finish" not in output


def test_a_failure_is_saved_even_if_the_rank_then_ends_at_once(tmp_path, capsys):
    script = f"""{PRELUDE}
jaxcoll.init()
try:
    jax.block_until_ready(jaxcoll.allgather_ragged(x, 251))
except Exception:
    assert not list(pathlib.Path(os.environ["TMPDIR"]).glob("jaxcoll-*")), "it is no fault"
    jaxcoll._src.compat.effects.forget_tokens()
jaxcoll.allreduce(x).block_until_ready()
if rank == 1:
    sys.exit(3)
if rank == 3:
    raise KeyboardInterrupt
try:
    jaxcoll.allreduce(x).block_until_ready()
except Exception as error:
    print(error)
    os._exit(1)
"""
    (tmp_path / "file").touch()
    with forks.Job(script, 4, env={"TMPDIR": tmp_path}) as job:
        for rank in range(4):
            job.start(rank, {"JAXCOLL_TRACE": tmp_path / "file"} if rank == 2 else {})
        results = job.wait()
        assert not [path for path in job.directory.iterdir() if path.is_dir()]
    assert results.returncodes == [1, 3, 1, -signal.SIGINT], results
    (directory,) = tmp_path.glob("jaxcoll-*")
    for rank in (0, 1, 3):
        assert results[rank].stderr.count(f"See: jaxcoll trace {directory}\n") == 1, results
    assert re.search(r"warning: rank 2 .* could not save .*Not a directory", results[2].stderr)
    assert "jaxcoll: " in results[2].stdout and "could not save" not in results[2].stdout

    output = trace(capsys, directory, "-o", os.devnull)
    for expected in [
        r"saved at a fault: rank 0 ",
        r"saved at an error of its own: rank 1 .*, rank 3 ",
        r"no record here .*: rank 2\n",
        r"did not finish:\n  rank 0 .*: failed, allreduce sum .*\n  rank 1 .*: had not begun it\n",
    ]:
        assert re.search(expected, output), output


def test_a_file_system_that_hangs_holds_back_neither_the_error_nor_the_exit(tmp_path):
    source = "#include <unistd.h>\nint renameat() { for (;;) pause(); }"
    command = ["cc", "-shared", "-fPIC", "-o", tmp_path / "hang.so", "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True, timeout=100)
    script = f"{PRELUDE}jaxcoll.init(); np.asarray(jaxcoll.allreduce(x[rank:]))"
    with forks.Job(script, 2, env={"JAXCOLL_TRACE": tmp_path}) as job:
        jobs.Job.start(job, 0, {"LD_PRELOAD": tmp_path / "hang.so"})  # A fork would not load it.
        job.start(1)
        ranks = job.wait(60)
    assert ranks.returncodes == [1, 1] and "differs between ranks" in ranks[0].stderr, ranks
    assert ranks[0].stderr.count("its file system does not answer") == 1


def test_calls_have_their_names_in_a_profile(tmp_path):
    @jax.jit
    @jax.shard_map(mesh=jaxcoll.mesh(), in_specs=P("data"), out_specs=P("data"))
    def step(x):
        with jax.named_scope("layer"):
            gathered = jax.grad(lambda x: (jaxcoll.allgather(x, "data") ** 2).sum())(x)
        return gathered + jaxcoll.allreduce(x, "data", compression="int8")

    def run():
        x = np.ones(8 * jax.device_count(), np.float32)
        jax.block_until_ready([step(x), jaxcoll.broadcast(x)])

    run()
    with jax.profiler.trace(tmp_path):
        run()
    (file,) = tmp_path.rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(file)).planes
    events = [event for plane in planes for line in plane.lines for event in line.events]
    names = {event.name.partition(".")[0] for event in events if "hlo_op" in dict(event.stats)}
    kinds = ("allgather", "reduce_scatter", "allreduce", "broadcast")
    assert names >= {f"jaxcoll_{kind}" for kind in kinds}
    assert not [name for name in names if "custom-call" in name or "ffi" in name]


def test_messages_show_with_their_waits_and_the_one_that_failed(tmp_path, capsys):
    script = f"""{PRELUDE}
jaxcoll.init()
for turn in range(3):
    if rank == 0:
        pathlib.Path(f"turn {{turn}}").touch()
        jaxcoll.recv(x, jaxcoll.ANY_SOURCE, tag=4).block_until_ready()
    else:
        wait_until(pathlib.Path(f"turn {{turn}}").exists, "rank 0")
        time.sleep(0.2)
        jaxcoll.send(x, 0, tag=4)
if rank == 0:
    jaxcoll.recv(x, 1, tag=5).block_until_ready()
"""
    job = forks.run_job(script, 2, env={"JAXCOLL_TRACE": tmp_path})
    assert job.returncodes == [1, 0], job
    output = trace(capsys, tmp_path, "-o", tmp_path / "out.json")
    assert re.search(rf"send +{line_of(script, 'send(')} +3 +3 kB ", output), output
    assert re.search(rf"recv +{line_of(script, 'ANY_')} +3 +3 kB .* rank 1\n", output), output
    assert f"recv from rank 1 with tag 5 at {line_of(script, 'tag=5')} did not finish" in output

    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    names = [event["name"] for event in events if event["ph"] == "X" and event["cat"] == "message"]
    assert (
        names == ["recv from rank 1"] * 3 + ["recv from rank 1 (failed)"] + ["send to rank 0"] * 3
    )
    arrows = [(event["ph"], event["pid"]) for event in events if event["ph"] in "sf"]
    assert arrows == [("s", 2), ("f", 1)] * 3
    # Each receive has waited, and Perfetto would turn round an arrow to a span that began earlier.
    sent, arrived = ([event["ts"] for event in events if event["ph"] == end] for end in "sf")
    assert [event["ts"] for event in events if event["name"] == "arrives"] == arrived
    assert all(first <= second for first, second in zip(sent, arrived, strict=True))
