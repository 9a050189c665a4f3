"""The JAXCOLL_* variables."""

import dataclasses
import re

import pytest

from jaxcoll._src.base.config import Address, Settings, ZooKeeperPath, settings
from jaxcoll._src.base.errors import UsageError
from workers import forget_variables


@pytest.fixture(autouse=True)
def empty_environment(monkeypatch):
    forget_variables(monkeypatch)


def test_defaults():
    current = settings()
    assert (current.coordinator, current.rank, current.size) == (None, None, None)
    assert (current.timeout, current.start_timeout) == (600, 300)
    assert (current.engine, current.bucket_bytes) == ("auto", None)


@pytest.mark.parametrize(
    ("field", "text", "value"),
    [
        ("coordinator", "node-a.example:29500", Address("node-a.example", 29500)),
        ("coordinator", "127.0.0.1:1", Address("127.0.0.1", 1)),
        ("coordinator", "[::1]:65535", Address("::1", 65535)),
        ("coordinator", "zk://a:1/b/", ZooKeeperPath((Address("a", 1),), "/b")),
        ("rack", "row 3", "row 3"),
        ("interface", "eth0", "eth0"),
        ("secret", "sesame\n", "sesame"),
        ("rank", "0", 0),
        ("size", " 12\r\n", 12),
        ("timeout", "0.5", 0.5),
        ("start_timeout", "1e3", 1000),
        ("engine", "xla", "xla"),
        ("host_id", "node-b", "node-b"),
        ("bucket_bytes", "4096", 4096),
        ("gpu_wait", "0", False),
        ("cache_dir", "/scratch/cache", "/scratch/cache"),
        ("trace", "runs/7", "runs/7"),
        ("trace_calls", "1000000", 10**6),
    ],
)
def test_a_variable_is_read_at_each_call(monkeypatch, field, text, value):
    before = settings()
    monkeypatch.setenv(f"JAXCOLL_{field.upper()}", text)
    assert settings() == dataclasses.replace(before, **{field: value})


BAD_VALUES = {
    "LONG_PATHS": ["", "auto", "2"],
    "COORDINATOR": [
        "",
        "host",
        ":1",
        "h:0",
        "h:65536",
        "h:x",
        "::1:5",
        "[x]:5",
        "http://h:5",
        "a..b:1",
        *(f"zk://{rest}" for rest in ("", "a:1", "a:1/", "a/b", "a:1,/b", "a:1/b//c", "a:1/b/..")),
    ],
    "RANK": ["", "-1", "1.0", "one", "\N{SUPERSCRIPT TWO}"],
    "SIZE": ["0", " ", "2,2", "9" * 5000],
    "TIMEOUT": ["nan", "inf", "-1", "0", "10s", "1e30"],
    "START_TIMEOUT": ["", "nan"],
    "ENGINE": ["", "gloo"],
    "INTERCEPT": ["", "no"],
    "COMPRESSION": ["", "int4", "powersgd"],
    "HOST_ID": [" ", "x" * 256, "a\tb"],
    "BUCKET_BYTES": ["0", "32M"],
    "GPU_WAIT": ["", "no"],
    "TRACE": ["", "1", "True"],
    "TRACE_CALLS": ["0", "1000001", "all"],
}


@pytest.mark.parametrize("name", BAD_VALUES)
def test_a_bad_value_names_the_variable_and_the_fix(monkeypatch, name):
    for text in BAD_VALUES[name]:
        monkeypatch.setenv(f"JAXCOLL_{name}", text)
        start = re.escape(f"jaxcoll: JAXCOLL_{name}={text!r}")
        with pytest.raises(UsageError, match=f"^{start} .* Set it to "):
            settings()


def test_the_secret_is_never_shown(monkeypatch):
    monkeypatch.setenv("JAXCOLL_SECRET", "sesame")
    assert "sesame" not in f"{settings()} {settings().shared()}"
    monkeypatch.setenv("JAXCOLL_SECRET", " ")
    with pytest.raises(UsageError, match="JAXCOLL_SECRET is not valid"):
        settings()


@pytest.mark.parametrize("text", ["localhost:80", "[::1]:80", "zk://a:1,[::1]:2/b/c"])
def test_an_address_prints_as_it_was_written(text):
    assert str(Settings().with_arguments(coordinator=text).coordinator) == text


def test_arguments_override_variables_and_are_checked_alike():
    assert Settings(rank=1, size=2).with_arguments(rank=0, size=None) == Settings(rank=0, size=2)
    for bad in ({"rank": True}, {"size": 2.5}, {"timeout": float("nan")}, {"coordinator": 80}):
        with pytest.raises(UsageError, match=rf"jaxcoll: init\({next(iter(bad))}="):
            Settings().with_arguments(**bad)
