"""Builds the site, in MkDocs' strict mode, which checks the links and anchors between pages."""

import dataclasses
import importlib
import inspect
import re
import subprocess
import sys

import pytest

from jaxcoll.__main__ import _COMMANDS
from jaxcoll._src.base import config
from jobs import environment
from pages import ROOT

MODULES = ["jaxcoll", "jaxcoll.compression", "jaxcoll.elastic", "jaxcoll.optax"]


def public_objects():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                yield f"{module.__name__}.{name}", value


def references_to_pages():
    """Those outside the manual, as in comments and messages."""
    folders = ["jaxcoll", "xla_ffi", "examples", "benchmarks", "tests", ".ci"]
    files = [ROOT / "Makefile", *(file for name in folders for file in (ROOT / name).rglob("*"))]
    for file in files:
        is_source = file.suffix in ("", ".py", ".pyi", ".cc", ".h", ".cu", ".cuh")
        if is_source and file.is_file() and "releases" not in file.parts:
            text = file.read_text(errors="replace")
            for page, anchor in re.findall(r"\bdocs/([\w/]+)\.md(?:#([\w-]+))?", text):
                yield file, page, anchor


def test_site(tmp_path):
    """One test, since each of pytest's workers would build the site again."""
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path]
    result = subprocess.run(
        command, cwd=ROOT, env=environment(), capture_output=True, text=True, timeout=170
    )
    assert result.returncode == 0, result.stderr
    site = {str(x.relative_to(tmp_path))[:-5]: x.read_text() for x in tmp_path.rglob("*.html")}

    for name, _ in public_objects():
        assert f'id="{name}"' in site["reference/api"]
    for name in _COMMANDS:
        assert f"usage: jaxcoll {name}" in site["reference/commands"]
    for field in dataclasses.fields(config.Settings):
        assert f"<code>{config.variable_of(field.name)}</code>" in site["reference/variables"]

    for file, page, anchor in references_to_pages():
        assert page in site, file
        assert not anchor or f'id="{anchor}"' in site[page], file

    from_other_hosts = r'<(?!a )\w+ [^>]*(?:src|href)="(?:\w+:)?//[^"]*'
    assert [found for html in site.values() for found in re.findall(from_other_hosts, html)] == []


@pytest.mark.parametrize(("name", "value"), [x for x in public_objects() if callable(x[1])])
def test_a_docstring_names_every_argument(name, value):
    text = vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__
    assert text and not text.startswith(f"{value.__name__}(")  # As a dataclass's own does.
    if inspect.isfunction(value):
        arguments = inspect.signature(value).parameters
        assert [x for x in arguments if not re.search(rf"`{x}\b|^ +{x}:", text, re.M)] == []
