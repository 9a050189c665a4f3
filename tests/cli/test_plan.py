"""`jaxcoll plan`."""

import re

import pytest

from jaxcoll.__main__ import main


def plan(capsys, arguments):
    assert main(["plan", *arguments.split()]) == 0
    table = capsys.readouterr().out.split("\n\n")[1]
    rows = [re.split(r"  +", line) for line in table.splitlines()[1:]]
    return {name: columns for name, *columns in rows}


def test_a_rack_sends_one_copy_hierarchically_and_one_for_each_rank_when_halving(capsys):
    rows = plan(capsys, "--parameters 1B -np 64 --ranks-per-host 4 --hosts-per-rack 8")
    assert rows["hierarchical (auto)"][1:3] == ["7.5 GB", "4 GB"]
    assert rows["halving, doubling"][2] == "128 GB"
    assert rows["hierarchical, bf16"][1:3] == ["7.25 GB", "2 GB"]
    assert len(rows) == 12


def test_half_precision_saves_bytes_except_in_partial_sums_and_under_a_codec(capsys):
    full, half = (
        plan(capsys, f"--parameters 1B -np 4 --dtype {dtype}") for dtype in ("float32", "bfloat16")
    )
    assert [rows["hierarchical (auto)"][1] for rows in (full, half)] == ["6 GB", "3 GB"]
    assert [rows["ring"][1] for rows in (full, half)] == ["6 GB", "4.5 GB"]
    assert half["doubling"][1] == full["doubling"][1] == "8 GB"
    assert half["hierarchical, int8"][1] == full["hierarchical, int8"][1]


@pytest.mark.parametrize("on_a_host", [1, 2])
def test_the_output_explains_itself(capsys, on_a_host):
    main(f"plan --parameters 1M -np 4 --dtype float16 --ranks-per-host {on_a_host}".split())
    _, table, notes = capsys.readouterr().out.split("\n\n", 2)
    for column in re.split(r"  +", table.splitlines()[0].strip()):
        assert re.search(rf"^{column}  +\w", notes, re.M)
    assert "model of CPUs" in notes and ("estimate" in notes) == (on_a_host > 1)


def test_a_slow_uplink_sets_the_time(capsys):
    cluster = "-np 8 --hosts-per-rack 4 --link 1gbit --oversubscription 16"
    rows = plan(capsys, f"--parameters 250M --leaves 1 {cluster}")
    seconds = float(rows["hierarchical (auto)"][3].removesuffix(" s"))
    assert rows["hierarchical (auto)"][4] == "uplink"
    assert 32 < seconds < 32 * 1.06  # A gigabyte at a quarter of a gigabit, and its headers.


def test_few_steps_win_for_a_small_model(capsys):
    assert "doubling (auto)" in plan(capsys, "--parameters 100 -np 1024")


def test_a_very_large_job(capsys):
    cluster = "-np 10000 --ranks-per-host 8 --hosts-per-rack 25"
    assert plan(capsys, f"--parameters 175B {cluster}")["hierarchical (auto)"][2] == "1.372 TB"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--parameters lots -np 2", "'lots' is not a count"),
        ("--parameters 1M -np 2 --link 10", "such as 10gbit"),
        ("--parameters 1M -np 2 --oversubscription 0", "such as 4"),
        ("--parameters 1M -np 4 --ranks-per-host 4", "two or more hosts"),
        ("--parameters 1M -np 2 --dtype int8", "bfloat16"),
        ("--parameters 1M -np 6 --hosts-per-rack 4", "do not fill racks"),
    ],
)
def test_bad_input(capsys, arguments, words):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", *arguments.split()])
    assert words in capsys.readouterr().err
