"""The code blocks of README.md and docs/, and the output that they show."""

import dataclasses
import pathlib
import re

ROOT = pathlib.Path(__file__).resolve().parents[2]

# What differs from run to run. Other numbers may differ in their last digit.
VARYING = re.compile(
    r"[\d.,]+ ([num]?s|[MG]bit/s|warnings?)\b"  # Times, and the doctor's verdict on them.
    r"|jaxcoll-[\w-]+"  # A job's name.
    r"|(?<=float32)\[\d+,\d+\]"  # XLA may transpose a matrix.
)
DECIMAL = re.compile(r"\d+\.\d+")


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


def _is_shown_by(shown, line):
    shown, line = (" ".join(VARYING.sub("~", text).split()) for text in (shown, line))
    parts = DECIMAL.split(shown)
    pattern = f"({DECIMAL.pattern})".join(re.escape(x).replace(r"\.\.\.", ".*") for x in parts)
    match = re.fullmatch(pattern, line)
    return match and all(
        abs(float(ours) - float(theirs)) < 1.5 * 10 ** -len(ours.partition(".")[2])
        for ours, theirs in zip(DECIMAL.findall(shown), match.groups(), strict=True)
    )


def differences(shown, output):
    """Ranks print in any order, so the order of lines does not count."""
    shown, left = ([x for x in text.splitlines() if x.strip()] for text in (shown, output))
    missing = []
    for each in (line for line in shown if line != "..."):
        found = next((line for line in left if _is_shown_by(each, line)), None)
        left.remove(found) if found else missing.append(f"not printed: {each}")
    return missing + ([] if "..." in shown else [f"not shown: {line}" for line in left])
