"""`jaxcoll bench` times every collective and checks its results."""

import dataclasses
import json
import re
import subprocess
import sys

import jax
import pytest

import forks
import jaxcoll
from jaxcoll import _native
from jaxcoll._src.cli.bench import cases, command, timing, tune
from jobs import TESTS, environment, run_job


def test_every_collective_has_a_row_on_two_processes():
    kinds = [*cases.CASES, *cases.ROOTED_CASES]
    assert sorted(kinds) == sorted(_native.kinds)
    options = ["--sizes", "1K", "--trials", "1", "--collective", *kinds]
    result = subprocess.run(
        [sys.executable, "-m", "jaxcoll", "bench", *options],
        env=environment(),
        capture_output=True,
        text=True,
        timeout=170,
    )
    assert result.returncode == 0, result.stderr
    titles = re.findall(r"(\w+), float32, in a jitted loop; 2 processes.*shm", result.stdout)
    assert titles == kinds
    assert re.search(r"\[12 of 12, about \d+ s left]", result.stdout)
    wrong = re.findall(r" 1024(?: +[\d.]+){3} +(\d+)(?: +[\d.]+){3} +[\d.]+x", result.stdout)
    assert wrong == ["0"] * len(titles)


def test_a_wrong_result_is_counted_and_fails(monkeypatch, capsys):
    broken = cases.Case(lambda x: x + 100, cases.CASES["allreduce"].reference, lambda n: 1)
    monkeypatch.setitem(cases.CASES, "allreduce", broken)
    monkeypatch.setattr(timing, "TRIAL_SECONDS", 0)
    options = ["-np", "1", "--sizes", "64", "--collective", "allreduce", "--per-dispatch"]
    assert command.main(options) == 1
    assert "128 elements differ" in capsys.readouterr().out


def test_a_wrong_result_between_processes_is_counted(monkeypatch, capsys):
    broken = dataclasses.replace(cases.ROOTED_CASES["reduce"], ours=lambda x: x + 100)
    monkeypatch.setitem(cases.ROOTED_CASES, "reduce", broken)
    monkeypatch.setattr(timing, "TRIAL_SECONDS", 0)
    assert command.main(["-np", "1", "--sizes", "64", "--collective", "reduce"]) == 1
    assert "16 elements differ" in capsys.readouterr().out


def test_a_codec_is_timed_beside_exact_calls_with_its_error(monkeypatch, capsys):
    monkeypatch.setattr(timing, "time_interleaved", lambda runners, _: [1, 2, 5][: len(runners)])
    assert command.main(["-np", "1", "--sizes", "64K", "--compression", "int8"]) == 0
    output = capsys.readouterr().out
    assert len(re.findall(r"float32 as int8", output)) == 5
    errors = re.findall(r"(\S+e-\d+) .* 5\.0x +2000000\.00 +2\.0x", output)
    assert len(errors) == 5 and all(3e-3 < float(error) < 2e-2 for error in errors), output


def test_tuning_really_tries_each_algorithm():
    script = """
        import jaxcoll
        from jaxcoll._src.cli.bench import command, timing, tune

        def bytes_in_place_of_seconds(runner, calls):
            before = jaxcoll.bytes_sent()
            runner(2)
            return float(jaxcoll.allreduce(jaxcoll.bytes_sent() - before, op="max")) / 1e6

        tune._LAYERS, tune._BUCKETS, timing._time = 3, (1,), bytes_in_place_of_seconds
        command.main(["--tune", "--sizes", "12K", "--trials", "1"])
    """
    output = run_job(script, 3).assert_ok()[0].stdout
    auto, ring, tree, _ = map(float, re.search(r"12288 (.*)", output)[1].split())
    assert ring < auto <= tree
    assert output.endswith("export JAXCOLL_ALGORITHM=ring  # 1.50x\n")


def test_tuning_compares_with_the_present_settings_and_really_changes_the_buckets():
    script = """
        import jaxcoll
        from jaxcoll._src.core import buckets
        from jaxcoll._src.cli.bench import command, timing, tune

        def fill(*arguments, real=buckets.fill):
            limits.append(arguments[2])
            return real(*arguments)

        limits, buckets.fill = [], fill
        tune._LAYERS, tune._BUCKETS = 1, (123,)
        timing.time_interleaved = lambda runners, trials: [2, 1, 2, 2][: len(runners)]
        command.main(["-np", "1", "--tune", "--sizes", "4"])
        assert limits[-1] == 123 and 456 in limits, limits
    """
    env = {"JAXCOLL_ALGORITHM": "tree", "JAXCOLL_BUCKET_BYTES": 456}
    output = forks.run_job(script, 1, devices=2, env=env).assert_ok()[0].stdout
    assert re.findall(r"export (\S+)", output) == [
        "JAXCOLL_ALGORITHM=auto",
        "JAXCOLL_BUCKET_BYTES=123",
    ]


@pytest.mark.parametrize(
    ("devices", "engine", "words"), [(1, "shm", "one device"), (2, "xla", "the xla engine")]
)
def test_tuning_is_refused_where_it_could_measure_only_noise(devices, engine, words, monkeypatch):
    monkeypatch.setattr(jaxcoll, "mesh", lambda: jax.sharding.Mesh(jax.devices()[:devices], "data"))
    monkeypatch.setattr(jaxcoll, "engine", lambda: engine)
    with pytest.raises(ValueError, match=f"jaxcoll: {words}"):
        next(tune.tune([4], 1))


def test_tuning_advises_only_what_beats_the_noise():
    assert tune.advise("X", "abc", [1.0, 0.97, 2.0]) == []
    assert tune.advise("X", "abc", [1.0, 0.97, 0.5]) == ["export X=c  # 2.00x"]


def test_the_comparison_of_messages_checks_its_results(tmp_path):
    compare = [sys.executable, TESTS.parent / "benchmarks/compare", "messages", "--trials", "1"]
    subprocess.run([*compare, "--peers", "--out", tmp_path], env=environment(), check=True)
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert [row["task"].split()[0] for row in rows] == ["round"] * 4 + ["heat"] * 3


@pytest.mark.timeout(400)
def test_the_comparison_saves_its_results(tmp_path):
    options = ["--quick", "--collective", "allreduce", "--sizes", "4", "--trials", "1"]
    styles = ["loop", "dispatch", "donated"]
    options += ["--styles", *styles]
    options += ["--tree", "200 small leaves", "--peers", "Gloo", "--out", tmp_path]
    compare = [sys.executable, TESTS.parent / "benchmarks/compare", "collectives", "trees"]
    subprocess.run(compare + options, env=environment(), timeout=390, check=True)
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert [row.get("style") or row["leaves"] for row in rows] == [*styles, 200]
    cell = r"^allreduce +4 B .* Gloo +[\d.]+x \([\d.-]+\) +[\d.,]+ +[\d.]+x  \(.*\)$"
    assert len(re.findall(cell, (tmp_path / "table.txt").read_text(), re.M)) == len(styles)
    pictures = {path.name for path in tmp_path.glob("*.png")}
    assert pictures == {"allreduce_2.png", "overview.png", "trees.png"}


@pytest.mark.parametrize(
    "options",
    [
        ["--sizes", "1X"],
        ["-np", "0"],
        ["--collective", "sum"],
        ["--compression", "topk"],
        ["--compression", "int8", "--tune"],
        ["--compression", "int8", "--dtype", "int32"],
        ["--compression", "int8", "--collective", "scan"],
    ],
)
def test_a_bad_option(options, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main(options)
    assert options[0] in capsys.readouterr().err
