"""A report as SVG charts. They have no background, and their colours suit light and dark pages."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator
from table import Report, Rows, sections, wall_clocks

_INK = "#7b838c"
_MARKS = {
    "copy": (_INK, "|"),
    "eager": ("#b07aa1", "s"),
    "stock": ("#d9822b", "D"),
    "max-autotune": ("#d1555a", "^"),
    "addplug": ("#2f86e0", "o"),
    "unfused": ("#b07aa1", "v"),
    "cusparse": ("#3a9d5d", "x"),
    "cusparse+build": ("#a39420", "+"),
}
_STYLE = {
    **dict.fromkeys(["text.color", "axes.labelcolor", "axes.edgecolor", "grid.color"], _INK),
    **dict.fromkeys(["xtick.color", "ytick.color"], _INK),
    **dict.fromkeys(["axes.spines.top", "axes.spines.right", "legend.frameon"], False),
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "font.size": 9,
    "grid.alpha": 0.2,
    "lines.markerfacecolor": "none",  # so that marks show through one another
    "lines.markeredgewidth": 1.3,
    "svg.fonttype": "none",
    "svg.hashsalt": "addplug",
    "text.parse_math": False,
}
_INCHES_A_ROW = 0.25

Panel = tuple[Callable[[Axes], None], int]  # how to draw it, and its height in rows


def draw(report: Report, folder: Path) -> None:
    """Writes the charts `headline`, `wall` and `memory`, and one a part, if they have figures."""
    charts: dict[str, list[Panel]] = {"headline": [], "wall": [], "memory": []}
    for title, names in report["headline"].items():
        rows = {name: report["rows"].get(name, {}) for name in names}
        in_device_time = {n: row for n, row in rows.items() if {"stock", "addplug"} <= row.keys()}
        walls = wall_clocks(rows)
        if pairs := walls or in_device_time:
            title += ", wall clock" if walls else ", device time"
            charts["headline"].append((partial(_speed_ups, title, pairs), len(pairs)))
    for section, rows, modes in sections(report):
        title, panels = section["title"], charts.setdefault(section["part"], [])
        if walls := wall_clocks(rows):
            charts["wall"].append((partial(_speed_ups, f"{title}, wall clock", walls), len(walls)))
        if times := _series(rows, modes, "{}"):
            sweep = partial(_sweep, section, times), 10
            dots = partial(_dots, title, "µs", list(rows), times), len(rows)
            panels.append(sweep if section["axis"] else dots)
        is_of_models = section["part"] in ("models", "libraries")
        if is_of_models and (peaks := _series(rows, modes, "{} peak MiB")):
            dots = partial(_dots, title, "peak memory, MiB", list(rows), peaks), len(rows)
            charts["memory"].append(dots)
    with matplotlib.rc_context(_STYLE):
        for name, panels in charts.items():
            if panels:
                _save(panels, report["card"], folder / Path(f"{name}.svg").name)


def _series(rows: Rows, modes: list[str], key: str) -> dict[str, dict[str, float]]:
    series = {
        mode: {
            name: row[key.format(mode)] for name, row in rows.items() if row.get(key.format(mode))
        }
        for mode in modes
    }
    return {mode: values for mode, values in series.items() if values}


def _save(panels: list[Panel], card: str, path: Path) -> None:
    heights = [rows for _, rows in panels]
    inches = _INCHES_A_ROW * sum(heights) + 0.7 * len(panels) + 0.4
    figure = Figure((8, inches), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    legend = {}
    for (axes,), (paint, _) in zip(grid, panels, strict=True):
        paint(axes)
        legend |= {line.get_label(): line for line in axes.lines if line.get_label() in _MARKS}
    if legend:
        figure.legend(legend.values(), legend, loc="outside upper right", ncols=len(legend))
    figure.supxlabel(card, x=0.99, ha="right", fontsize=8)
    figure.savefig(path, transparent=True, metadata={"Date": None, "Creator": None})


def _speed_ups(title: str, rows: Rows, axes: Axes) -> None:
    gains = [row["stock"] / row["addplug"] for row in rows.values()]
    labels = [
        f"{gain:.2f}\N{MULTIPLICATION SIGN}  ({row['stock']:,.0f} → {row['addplug']:,.0f} µs)"
        for gain, row in zip(gains, rows.values(), strict=True)
    ]
    # Bars grow from stock's line on a logarithmic axis, so that one long bar dwarfs no other.
    lengths = [gain - 1 for gain in gains]
    axes.barh([*map(_short, rows)], lengths, 0.65, left=1, color=_MARKS["addplug"][0])
    for place, (gain, label) in enumerate(zip(gains, labels, strict=True)):
        axes.text(1.03 * max(gain, 1), place, label, va="center")
    if (first := axes.figure.axes[0]) is not axes:
        axes.sharex(first)
    axes.set_xscale("log")
    # The labels need room to the right of the longest bar of any panel.
    ends = [bar.get_x() + bar.get_width() for panel in axes.figure.axes for bar in panel.patches]
    axes.set_xlim(0.9 * min(1, *ends), max(2, *ends) ** 1.7)
    axes.xaxis.set_minor_locator(NullLocator())
    axes.axvline(1, color=_MARKS["stock"][0], linewidth=1)
    axes.set_xticks([1], ["stock Inductor"], color=_MARKS["stock"][0])
    axes.set(title=title)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.spines[:].set_visible(False)
    if axes is axes.figure.axes[-1]:
        axes.set_xlabel("speed-up, on a logarithmic scale")
    axes.tick_params(length=0)


def _dots(
    title: str, unit: str, names: list[str], series: dict[str, dict[str, float]], axes: Axes
) -> None:
    for mode, values in series.items():
        places = [names.index(name) for name in values]
        axes.plot(list(values.values()), places, linestyle="none", **_look(mode))
    axes.set(title=title, xscale="log", xlabel=f"{unit} (less is better)")
    axes.set_yticks(range(len(names)), [*map(_short, names)])
    axes.set_ylim(len(names) - 0.5, -0.5)
    _label_plainly(axes.xaxis)
    axes.grid()


def _sweep(section: dict[str, Any], series: dict[str, dict[str, float]], axes: Axes) -> None:
    points = section["points"]
    for mode, values in series.items():
        axes.plot([points[n] for n in values], list(values.values()), linewidth=1.2, **_look(mode))
    axes.set(title=section["title"], xlabel=section["axis"], ylabel="µs (less is better)")
    axes.set(xscale="log", yscale="log")
    axes.set_xticks(list(points.values()), [f"{x:.3g}" for x in points.values()])
    axes.xaxis.set_minor_locator(NullLocator())
    _label_plainly(axes.yaxis)
    axes.grid()


def _short(name: str) -> str:
    """The panel's title says the rest."""
    return name.removesuffix(", training").removesuffix(", inference")


def _look(mode: str) -> dict[str, Any]:
    colour, marker = _MARKS[mode]
    fill = colour if mode == "addplug" else "none"
    return {"label": mode, "color": colour, "marker": marker, "markerfacecolor": fill}


def _label_plainly(axis: Any) -> None:
    axis.get_major_locator().set_params(subs=(1, 3))
    axis.set_major_formatter("{x:,.10g}")
    axis.set_minor_locator(NullLocator())
