"""MkDocs hooks, which bring in files from outside docs/ and fill in the generated tables.

Pages link to each other by their paths in the repository, so that they read well there too.
"""

import ast
import contextlib
import dataclasses
import inspect
import io
import itertools
import os
import pathlib
import re
from unittest import mock

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

from jaxcoll import __main__ as cli
from jaxcoll._src.base.config import Settings, variable_of
from jaxcoll._src.runtime.rendezvous import launchers

ROOT = pathlib.Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
OUTER_PAGES = {
    "index.md": ROOT / "README.md",
    "CHANGELOG.md": ROOT / "CHANGELOG.md",
    "CONTRIBUTING.md": ROOT / "CONTRIBUTING.md",
}
LINKED_PATH = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for uri, path in OUTER_PAGES.items():
        files.append(File.generated(config, uri, abs_src_path=str(path)))
    linked = {
        _resolve(page, link)
        for page in files.documentation_pages()
        for link in LINKED_PATH.findall(page.content_string)
    }
    for path in sorted(linked):
        if path.is_file() and _uri(path).startswith("source/"):
            text = f"# {path.relative_to(ROOT)}\n\n````{path.suffix[1:]}\n{path.read_text()}````\n"
            hidden = InclusionLevel.NOT_IN_NAV
            files.append(File.generated(config, _uri(path), content=text, inclusion=hidden))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    def in_site(link: re.Match[str]) -> str:
        target = _uri(_resolve(page.file, link[0]))
        return os.path.relpath(target, os.path.dirname(page.file.src_uri) or ".")

    if page.file.src_uri.startswith("source/"):
        return markdown
    markdown = LINKED_PATH.sub(in_site, markdown)
    tables = {"commands": _commands, "variables": _variables, "launchers": _launchers}
    return re.sub(r"<!-- (\w+) -->", lambda name: tables[name[1]](), markdown)


def _resolve(page: File, link: str) -> pathlib.Path:
    return (OUTER_PAGES.get(page.src_uri, DOCS / page.src_uri).parent / link).resolve()


def _uri(path: pathlib.Path) -> str:
    """Where a file of the repository is in the site. Source files get a page that shows them."""
    if path.is_relative_to(DOCS):
        return str(path.relative_to(DOCS))
    outer = {file: uri for uri, file in OUTER_PAGES.items()}
    return outer.get(path) or f"source/{str(path.relative_to(ROOT)).replace('.', '_')}.md"


def _commands() -> str:
    sections = []
    for command in cli._COMMANDS:
        with (
            contextlib.redirect_stdout(io.StringIO()) as text,
            mock.patch.dict(os.environ, COLUMNS="82"),
            contextlib.suppress(SystemExit),
        ):
            cli.main([command, "--help"])
        sections.append(f"## `jaxcoll {command}`\n\n```text\n{text.getvalue()}```\n")
    return "\n".join(sections)


def _variables() -> str:
    # Python keeps no docstrings of fields.
    (definition,) = ast.parse(inspect.getsource(Settings)).body
    meanings = {
        field.target.id: " ".join(text.value.value.split())
        for field, text in itertools.pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }
    rows = ["| Variable | Default | Meaning |", "|---|---|---|"]
    for field in dataclasses.fields(Settings):
        default = field.default
        shown = f"{default:.0f}" if isinstance(default, int | float) else default or ""
        rule = " Equal on every rank." if field.metadata["shared"] else ""
        rows.append(f"| `{variable_of(field.name)}` | {shown} | {meanings[field.name]}{rule} |")
    return "\n".join(rows)


def _launchers() -> str:
    rows = ["| Launcher | Rank | Size |", "|---|---|---|"]
    for launcher in launchers.ALL:
        size = f"`{launcher.size}`" if launcher.size else ""
        rows.append(f"| {launcher.name} | `{launcher.rank}` | {size} |")
    return "\n".join(rows)
