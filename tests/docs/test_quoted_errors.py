"""docs/reference/faults.md quotes errors as the source has them."""

import re

from pages import ROOT


def test_every_quoted_error_exists():
    files = [
        *ROOT.glob("jaxcoll/**/*.py"),
        *ROOT.glob("xla_ffi/**/*.cc"),
        *ROOT.glob("xla_ffi/**/*.h"),
    ]
    source = re.sub(r'"\s*\n\s*f?"', "", "\n".join(file.read_text() for file in files))
    quotes, column = [], None
    for line in (ROOT / "docs/reference/faults.md").read_text().splitlines():
        cells = line.split(" | ")
        if "The error says" in line:
            column = next(i for i, cell in enumerate(cells) if "The error says" in cell)
        elif line.startswith("| "):
            quotes += re.findall(r"`([^`]+)`", cells[column])
    assert len(quotes) > 15
    assert [quote for quote in quotes if quote not in source] == []
