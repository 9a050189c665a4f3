"""The code blocks of README.md and docs/."""

import dataclasses
import pathlib
import re

ROOT = pathlib.Path(__file__).resolve().parents[2]


@dataclasses.dataclass(frozen=True)
class Block:
    language: str
    text: str
    line: int

    @property
    def file(self):
        """A whole program begins with a comment that names its file."""
        name = re.match(r"# (\w+\.py)\n", self.text)
        return name and name[1]


def read(page):
    text = (ROOT / page).read_text()
    return [
        Block(block[1], block[2], text.count("\n", 0, block.start(2)) + 1)
        for block in re.finditer(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    ]


def blocks_of(page):
    """The Python that is no whole program, compiled with the page's name and line numbers."""
    return [
        compile("\n" * (block.line - 1) + block.text, str(ROOT / page), "exec")
        for block in read(page)
        if block.language == "python" and not block.file
    ]
