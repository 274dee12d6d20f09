"""A report as text: scatters and scans in a table, adds in a line, and then the findings."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from .records import Finding, Report, Site

T = TypeVar("T")

_HEADINGS = "op", "count", "place", "sizes of each", "launches", "template", "why", "fused"
_LAYER_NUMBER = re.compile(r"(\d+)(?=.* \()")  # The module's path comes before the bracket.
_MOST_LISTED = 3


def format_report(report: "Report") -> str:
    adds = [site for site in report.sites if site.family == "add"]
    others = [site for site in report.sites if site.family != "add"]
    missing = "scatter or scan" if adds else "add, scatter or scan"
    sections = [
        _table(others) or [f"No {missing} was compiled."],
        _summary(adds),
        _findings("Left in ATen", report.left_in_aten),
        _findings("Graph breaks", report.graph_breaks),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def _table(sites: Sequence["Site"]) -> list[str]:
    if not sites:
        return []

    def likeness(site: "Site") -> Hashable:
        decision = site.template, site.ours, site.reason
        return (
            site.op,
            site.backward,
            _without_numbers(_place(site)),
            *decision,
            *(site.sizes or ()),
        )

    groups = _grouped(sorted(sites, key=lambda site: site.backward), likeness)
    reasons = list(dict.fromkeys(group[0].reason for group in groups))
    table = [_HEADINGS, *(_row(group, reasons.index(group[0].reason) + 1) for group in groups)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    launches = sum(site.launches or 0 for site in sites)
    return [
        f"Scatters and scans: {len(sites)}, of which {sum(map(_is_ours, sites))} ours, "
        f"in {launches} launch{'' if launches == 1 else 'es'}",
        *("  ".join(map(str.ljust, row, widths)).rstrip() for row in table),
        *(f"[{number}] {printable(reason)}" for number, reason in enumerate(reasons, 1)),
    ]


def _row(sites: Sequence["Site"], note: int) -> tuple[str, ...]:
    first = sites[0]
    sizes = (
        f"{_span([(site.sizes or {})[name] for site in sites])} {name}"
        for name in first.sizes or ()
    )
    counted = [site.launches for site in sites if site.launches is not None]
    return (
        printable(first.op) + ", backward" * first.backward,
        str(len(sites)),
        _folded(map(_place, sites)),
        ", ".join(sizes) or "-",
        str(sum(counted)) if counted else "-",
        first.template or ("none (ours)" if first.ours else "stock"),
        f"[{note}]",
        _listed(name for site in sites for name in site.fused) or "-",
    )


def _summary(adds: Sequence["Site"]) -> list[str]:
    if not adds:
        return []
    ours = [add for add in adds if _is_ours(add)]
    reasons = Counter(add.reason for add in adds if not _is_ours(add))
    line = f"Adds: {len(adds)}, of which {len(ours)} in our kernels"
    if templates := _listed(add.template for add in ours if add.template):
        line += f" ({templates})"
    for reason, _ in reasons.most_common(1):
        line += f"; {reasons.total()} left to stock, {'mostly ' * (len(reasons) > 1)}as {reason}"
    return [line]


def _findings(title: str, findings: Sequence["Finding"]) -> list[str]:
    lines = [f"{title}: {len(findings)}"] if findings else []
    for advised in _grouped(findings, lambda finding: finding.advice):
        for group in _grouped(advised, lambda one: (one.what, _without_numbers(one.place))):
            times = f", {len(group)} times" * (len(group) > 1)
            place = _folded(finding.place for finding in group)
            lines.append(f"  {place}{times}: {printable(group[0].what)}")
        lines.append(f"    {advised[0].advice}")
    return lines


def _is_ours(site: "Site") -> bool:
    return site.ours or site.template is not None


def _place(site: "Site") -> str:
    return site.place or site.source


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _without_numbers(place: str) -> tuple[str, ...]:
    return tuple(_LAYER_NUMBER.split(place)[::2])


def _folded(places: Iterable[str]) -> str:
    """One text for places that differ only in the numbers of their layers."""
    text = ""
    for parts in zip(*map(_LAYER_NUMBER.split, places), strict=True):
        if len(set(parts)) == 1:
            text += parts[0]
            continue
        numbers = sorted(set(map(int, parts)))
        is_run = len(numbers) == numbers[-1] - numbers[0] + 1 > _MOST_LISTED
        text += (
            "{" + (f"{numbers[0]}..{numbers[-1]}" if is_run else ",".join(map(str, numbers))) + "}"
        )
    return printable(text)


def _span(sizes: Sequence[int | None]) -> str:
    known = [size for size in sizes if size is not None]
    if len(known) < len(sizes):
        return "?"
    return "..".join(f"{size:,}" for size in sorted({min(known), max(known)}))


def _listed(names: Iterable[str]) -> str:
    distinct = sorted(set(map(printable, names)))
    more = len(distinct) - _MOST_LISTED
    return ", ".join([*distinct[:_MOST_LISTED], f"{more} more"] if more > 1 else distinct)
