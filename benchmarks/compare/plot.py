"""Draws saved results. `python plot.py results.json picture.png` draws the manual's picture."""

import json
import pathlib
import sys
from collections.abc import Sequence
from typing import Any

import table
from job import STYLES
from table import Row

LINES = {
    "jaxcoll": {"color": "#d62728", "linewidth": 2.5},
    "jaxcoll, process mode": {"color": "#d62728", "linestyle": ":"},
    "Open MPI": {"color": "#9467bd"},
    "Open MPI, in place": {"color": "#9467bd", "linestyle": ":"},
    "MPICH": {"color": "#8c564b"},
    "MPICH, in place": {"color": "#8c564b", "linestyle": ":"},
    "mpi4jax": {"color": "#2ca02c"},
    "XLA's MPI": {"color": "#17becf"},
    "Gloo": {"color": "#1f77b4"},
    "torch": {"color": "#ff7f0e"},
}


def plot_all(rows: Sequence[Row], directory: pathlib.Path) -> None:
    for (name, ranks), chosen in table.group(rows, "collective", "ranks").items():
        by_style = table.group(chosen, "style")
        figure, panels = _figure(len(by_style), sharey=True)
        for panel, ((style,), of_style) in zip(panels, by_style.items(), strict=True):
            _draw_times(panel, of_style, f"{name} on {ranks} ranks,\n{STYLES[style]}")
        figure.savefig(directory / f"{name}_{ranks}.png", dpi=100)
    plot_overview(rows, directory / "overview.png")
    _plot_bars(rows, "tree", "milliseconds", directory / "trees.png")
    _plot_bars(rows, "task", "loop_microseconds", directory / "messages.png")
    _plot_bars(rows, "link", "step_milliseconds", directory / "steps.png")
    _plot_bars(rows, "link", "seconds_to_loss", directory / "time_to_loss.png")


def plot_overview(rows: Sequence[Row], path: pathlib.Path) -> None:
    """For two ranks in a loop: an allreduce's times, and each speed-up over the strongest peer."""
    by_name = table.group(table.group(rows, "ranks", "style")[2, "loop"], "collective")
    if ("allreduce",) not in by_name:
        return
    figure, (times, speed_ups) = _figure(2)
    _draw_times(times, by_name["allreduce",], "allreduce between two processes")
    for number, ((name,), chosen) in enumerate(by_name.items()):
        cells = table.cells(chosen)
        nudge = 1.07 ** (number - len(by_name) / 2)  # So that the ranges do not hide each other.
        sizes, middles = [nudge * cell.bytes for cell in cells], [cell.speed_up for cell in cells]
        (line,) = speed_ups.semilogx(sizes, middles, marker=".", label=name)
        ends = [[end(cell.speed_ups) for cell in cells] for end in (min, max)]
        speed_ups.vlines(sizes, *ends, color=line.get_color(), alpha=0.4)
    speed_ups.axhline(1, color="black", linewidth=1)
    speed_ups.set_ylim(bottom=0)
    _label(speed_ups, by_name["allreduce",], "speed-up over the strongest peer", "times as fast")
    figure.savefig(path, dpi=100)


def _figure(panels: int, **options: Any) -> tuple[Any, Sequence[Any]]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.6 * panels, 3.8), layout="constrained")
    return figure, figure.subplots(1, panels, squeeze=False, **options)[0]


def _draw_times(panel: Any, rows: Sequence[Row], title: str) -> None:
    by_size = {key[0]: table.median_times(each) for key, each in table.group(rows, "bytes").items()}
    for who, line in LINES.items():
        if times := {size: each[who] for size, each in by_size.items() if who in each}:
            panel.loglog(list(times), list(times.values()), marker=".", label=who, **line)
    _label(panel, rows, title, "µs for each call")


def _label(panel: Any, rows: Sequence[Row], title: str, quantity: str) -> None:
    sizes = sorted({row["bytes"] for row in rows})
    panel.set_xticks(sizes, map(table.name_size, sizes), fontsize=8, rotation=45)
    panel.minorticks_off()
    panel.set_title(title, fontsize=10)
    panel.set_ylabel(quantity)
    panel.grid(alpha=0.3)
    panel.legend(fontsize=7, ncols=2)


def _plot_bars(rows: Sequence[Row], key: str, quantity: str, path: pathlib.Path) -> None:
    if not (rows := [row for row in rows if quantity in row]):
        return
    figure, panels = _figure(len(rows))
    for panel, row in zip(panels, rows, strict=True):
        values = {who: value for who, value in row[quantity].items() if value is not None}
        panel.bar_label(panel.barh(list(values), list(values.values())), fmt="%.3g")
        panel.invert_yaxis()
        panel.set(title=row[key], xlabel=quantity.replace("_", " "))
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    results, picture = map(pathlib.Path, sys.argv[1:])
    plot_overview(json.loads(results.read_text())["rows"], picture)
