"""A report as Markdown."""

import re
from collections.abc import Iterator
from typing import Any

Report = dict[str, Any]
Rows = dict[str, dict[str, Any]]

# This mode times stock and the plugin in turns by the wall clock. Its cell holds both times.
WALL = "wall"
# The figures of a section's second table, and their formats.
_DETAILS = {"launches": "d", "peak MiB": ",.0f", "error": ".0e", "gradient error": ".0e"}


def sections(report: Report) -> Iterator[tuple[dict[str, Any], Rows, list[str]]]:
    """Each section that has something to show, with the rows and the modes of device time tried."""
    for section in report["sections"]:
        tried = {
            (name, mode)
            for name in section["rows"]
            for mode in section["modes"]
            if {mode, f"{mode} failed"} & report["rows"].get(name, {}).keys()
        }
        if tried:
            names, modes = map(set, zip(*tried, strict=True))
            rows = {name: report["rows"][name] for name in section["rows"] if name in names}
            yield section, rows, [mode for mode in section["modes"] if mode in modes - {WALL}]


def wall_clocks(rows: Rows) -> Rows:
    return {name: row[WALL] for name, row in rows.items() if WALL in row}


def markdown(report: Report) -> str:
    blocks = [_text(report["card"])]
    for section, rows, modes in sections(report):
        blocks += [f"### {_text(section['title'])}", _steps(rows)]
        if modes:
            blocks.append(_times(section, rows, modes))
        if not section["axis"]:
            blocks.append(_details(rows, [mode for mode in modes if mode != "copy"]))
    failures = [
        f"- {_text(name)}, {_text(key)}: {_text(row[key])}"
        for name, row in sorted(report["rows"].items())
        for key in sorted(row)
        if key.endswith(" failed")
    ]
    if failures:
        blocks += ["### Failures", "\n".join(failures)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _steps(rows: Rows) -> str:
    """The wall clock, and how much of it the device's time accounts for."""
    walls, rivals = wall_clocks(rows), ("stock", "addplug")
    failed = {name: "failed" for name, row in rows.items() if f"{WALL} failed" in row}
    columns = {f"{mode}, µs": _column(walls, mode, ",.0f") | failed for mode in rivals}
    columns["stock / addplug"] = {n: f"{w['stock'] / w['addplug']:.2f}" for n, w in walls.items()}
    for mode in rivals:
        columns[f"{mode}, device / wall"] = {
            name: f"{rows[name][mode] / wall[mode]:.2f}"
            for name, wall in walls.items()
            if mode in rows[name]
        }
    return _table(rows, columns, corner="By the wall clock") if walls or failed else ""


def _times(section: dict[str, Any], rows: Rows, modes: list[str]) -> str:
    columns = {section["axis"]: {n: f"{x:.3g}" for n, x in section["points"].items()}}
    for mode in modes:
        failed = {name: "failed" for name, row in rows.items() if f"{mode} failed" in row}
        columns[f"{mode}, µs"] = _column(rows, mode, ",.0f") | failed
    for peer in ("stock", "unfused"):
        columns[f"{peer} / addplug"] = {
            name: f"{row[peer] / row['addplug']:.2f}"
            for name, row in rows.items()
            if peer in modes and {peer, "addplug"} <= row.keys()
        }
    for mode in ("stock", "addplug"):
        columns[f"{mode} error"] = _column(rows, f"{mode} error", ".0e")
    return _table(rows, columns, corner="In device time" if wall_clocks(rows) else "Case")


def _details(rows: Rows, modes: list[str]) -> str:
    columns = {}
    for figure, style in _DETAILS.items():
        by_mode = [_column(rows, f"{mode} {figure}", style) for mode in modes]
        if any(by_mode):
            columns[figure] = {n: " / ".join(c.get(n, "-") for c in by_mode) for n in rows}
    return _table(rows, columns, corner=" / ".join(modes)) if columns else ""


def _column(rows: Rows, key: str, style: str) -> dict[str, str]:
    return {name: format(row[key], style) for name, row in rows.items() if row.get(key) is not None}


def _table(rows: Rows, columns: dict[str, dict[str, str]], corner: str = "Case") -> str:
    columns = {title: cells for title, cells in columns.items() if cells}
    lines = [[*map(_text, [corner, *columns])], ["---"] + ["--:"] * len(columns)]
    lines += [[_text(name), *(cells.get(name, "") for cells in columns.values())] for name in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _text(text: str) -> str:
    """One line, in which nothing is markup."""
    return re.sub(r"[\\`*|<>\[\]&$~]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))
