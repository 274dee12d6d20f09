"""Times operators and models on a GPU beside eager, stock Inductor and other peers.

Prints Markdown tables, and progress to stderr. The status is 1 if the plugin failed in any row.
"""

import argparse
import dataclasses
import json
import os
import re
import sys
import time
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from catalogue import HEADLINE, LIBRARY_ROWS, MODES, PARTS, SECTIONS
from libraries import PACKAGES
from pool import measured
from table import WALL, Report, markdown

from inductor_addplug.hardware.targets import interpreting

_GPU_BYTES_A_WORKER = 4.5 * 2**30


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    option, usual = parser.add_argument, [part for part in PARTS if part != "libraries"]
    option("--only", default="", help="a regular expression on the cases' names")
    option("--parts", nargs="+", choices=PARTS, default=usual, help="by default all but libraries")
    option("--modes", nargs="+", choices=MODES, default=MODES, help="by default all")
    option("--jobs", type=int, help="processes that compile at once; by default as many as fit")
    option("--json", type=Path, help="also write the figures here, after each one")
    option("--out", type=Path, help="a folder for results.json, results.md and the charts")
    option("--resume", action="store_true", help="keep the figures that the JSON already holds")
    option("--load", type=Path, help="measure nothing, and report from this JSON")
    option("--tiny", action="store_true", help="rehearse at tiny sizes; needs no GPU")
    options = parser.parse_args()
    try:
        re.compile(options.only)
    except re.error as error:
        parser.error(f"--only is not a regular expression: {error}")
    if options.jobs is not None and options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if options.resume and not (options.json or options.out):
        parser.error("--resume needs --json or --out")
    return options


def load(path: Path) -> Report:
    try:
        report = json.loads(path.read_text())
        return {key: report[key] for key in ("card", "rows", "sections", "headline")}
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"{path} is not a report of these benchmarks: {error!r}")


def survey(tiny: bool) -> tuple[str, int]:
    """What the figures are measured on, and how many workers it has room for."""
    versions = f"torch {torch.__version__}, Triton {version('triton')}"
    if torch.cuda.is_available() and not interpreting():
        card = torch.cuda.get_device_properties(0)
        room = min(len(os.sched_getaffinity(0)), int(card.total_memory / _GPU_BYTES_A_WORKER))
        return f"{card.name}, {versions}{', tiny sizes' if tiny else ''}", max(room, 1)
    if not tiny:
        sys.exit("The benchmarks need an NVIDIA GPU. --tiny rehearses them without one.")
    os.environ["TRITON_INTERPRET"] = "1"
    return f"Triton's interpreter, whose times mean nothing, {versions}", 1


def benchmark(options: argparse.Namespace, files: list[Path]) -> Report:
    card, room = survey(options.tiny)
    if options.tiny:
        os.environ["ADDPLUG_FORCE"] = "1"
    earlier = load(files[0]) if options.resume and files[0].exists() else None
    if earlier and earlier["card"] != card:
        sys.exit(f"{files[0]} was measured on {earlier['card']}, not on {card}.")
    parts = {*options.parts, *(s["part"] for s in (earlier["sections"] if earlier else ()))}
    rows = earlier["rows"] if earlier else {}
    sections = [dataclasses.asdict(section) for section in SECTIONS if section.part in parts]
    report = {"card": card, "rows": rows, "sections": sections, "headline": HEADLINE}

    chosen = dict.fromkeys(
        (name, mode)
        for section in SECTIONS
        for name in section.rows
        for mode in section.modes
        if section.part in options.parts and mode in options.modes and re.search(options.only, name)
    )
    if not chosen:
        sys.exit("No case matches --only, --parts and --modes.")
    cells = [(name, mode) for name, mode in chosen if mode not in rows.get(name, {})]
    needed = PACKAGES if any(name in LIBRARY_ROWS for name, _ in cells) else ()
    if missing := [package for package in needed if not find_spec(package)]:
        sys.exit(f"The library models need {' and '.join(missing)}: install the `libraries` extra.")
    save(report, files)
    began = time.monotonic()
    results = measured(cells, options.jobs or room, options.tiny)
    for number, ((name, mode), figures) in enumerate(results, 1):
        rows.setdefault(name, {}).pop(f"{mode} failed", None)
        rows[name] |= figures
        save(report, files)
        progress = f"[{number}/{len(cells)}, {time.monotonic() - began:.0f} s]"
        print(f"{progress} {name}: {mode} {outcome(mode, figures)}", file=sys.stderr)
    return report


def outcome(mode: str, figures: dict[str, Any]) -> str:
    if mode not in figures:
        return repr(figures[f"{mode} failed"])
    times = figures[mode].values() if mode == WALL else [figures[mode]]
    return " against ".join(f"{time:,.0f} µs" for time in times)


def is_our_failure(row: dict[str, Any]) -> bool:
    """The wall clock runs both backends, so stock's failure is its failure too."""
    ours = ["addplug", "unfused", *([] if "stock failed" in row else [WALL])]
    return any(f"{mode} failed" in row for mode in ours)


def save(report: Report, files: list[Path]) -> None:
    text = json.dumps(report, indent=1)
    for file in files:
        file.write_text(text)


def main() -> int:
    options = parse_options()
    files = [options.json] if options.json else []
    if options.out:
        from charts import draw  # before the run, which a missing matplotlib would waste

        files.append(options.out / "results.json")
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
    report = load(options.load) if options.load else benchmark(options, files)
    print(markdown(report), end="")
    if options.out:
        save(report, files)
        (options.out / "results.md").write_text(markdown(report), encoding="utf-8")
        draw(report, options.out)
    return int(any(map(is_our_failure, report["rows"].values())))


if __name__ == "__main__":
    sys.exit(main())
