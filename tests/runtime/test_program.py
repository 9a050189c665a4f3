"""What the workers of a job with no name must agree on. test_zookeeper.py has such jobs."""

import os
import sys
import types

import pytest

from jaxcoll._src.base.config import Address, Settings, ZooKeeperPath
from jaxcoll._src.base.differences import FILES, VARIABLES
from jaxcoll._src.runtime.coordinator import handshake
from jaxcoll._src.runtime.rendezvous import program

SERVER = Address("127.0.0.1", 2181)
UNNAMED = Settings(coordinator=ZooKeeperPath((SERVER,), "/jobs"))


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Of a program that has imported `model`, and was given `run.yaml` and `out.json`."""
    (tmp_path / "model.py").write_text("rate = os.getenv('PACE'), 'HOSTNAME'  # Not NOISE.")
    (tmp_path / "run.yaml").write_text("seed: ${oc.env:DRAW}")
    module = types.ModuleType("model")
    module.__file__ = str(tmp_path / "model.py")
    monkeypatch.setitem(sys.modules, "model", module)
    monkeypatch.setattr(sys, "argv", ["train.py", "--config=run.yaml", "out.json"])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(program, "_read", program._read.__wrapped__)
    return lambda: program.facts(UNNAMED, None)


def test_only_what_the_program_may_read_counts(read, monkeypatch, tmp_path):
    def changes():
        before, facts[:] = facts[0], [read()]
        return [name for name in before if before[name] != facts[0][name]]

    facts = [read()]
    for name in ("noise", "hostname", "cuda_visible_devices", "jaxcoll_rank"):
        monkeypatch.setenv(name.upper(), "1")
    (tmp_path / "out.json").write_text("{}")
    assert changes() == []
    for name, value in [("pace", ""), ("pace", os.fsdecode(b"\xff")), ("draw", "1")]:
        monkeypatch.setenv(name.upper(), value)
        assert changes() == [VARIABLES]
    for name in ("model.py", "run.yaml"):
        with open(name, "a") as file:
            file.write("\nwidth = 2")
        assert changes() == [FILES]


def test_any_number_of_variables_fits_the_handshake(read, monkeypatch, tmp_path):
    names = [f"V{number}" for number in range(100)]
    (tmp_path / "model.py").write_text(repr(names))
    for name in names:
        monkeypatch.setenv(name, "1")
    before = read()
    monkeypatch.setenv(names[-1], "2")
    assert read() != before and all(map(handshake.is_text, before.values()))


def test_a_script_with_no_file_is_known_by_its_code():
    def describe(rate):
        return program._describe(compile(f"def f(x): return x in {{'a', {rate}}}", "", "exec"))

    assert describe(1) == describe(1) != describe(2)


def test_a_name_a_secret_or_an_address_is_enough():
    assert program.facts(UNNAMED, "run7") == {}
    assert program.facts(Settings(coordinator=UNNAMED.coordinator, secret="x"), None) == {}
    assert program.facts(Settings(coordinator=SERVER), None) == {}
