"""What `compare` returns, and how it prints."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ..report.printing import printable

# Steps that keep the device fed leave it idle for up to a sixth of their time.
_BUSY_SHARE = 0.8
_FIGURES = {
    "wall_us": ("wall clock, µs", ",.0f"),
    "device_us": ("device time, µs", ",.0f"),
    "launches": ("launches", ",d"),
    "peak_mib": ("peak memory, MiB", ",.1f"),
}
_LAUNCH_FASTER = {
    "python": (
        'Try mode="reduce-overhead" if the sizes repeat, '
        'or options={"cpp_wrapper": True} if they do not.'
    ),
    "cpp_wrapper": 'Try mode="reduce-overhead" if the sizes repeat, or a larger batch.',
    "cuda_graphs": (
        "TORCH_LOGS=cudagraphs tells whether CUDA graphs were skipped. If not, try a larger batch."
    ),
}


@dataclass(frozen=True)
class Cost:
    wall_us: float
    device_us: float
    launches: int
    peak_mib: float | None

    @property
    def waits_on_host(self) -> bool:
        return self.device_us < _BUSY_SHARE * self.wall_us


@dataclass(frozen=True)
class Side:
    """One backend's outcome. It has no costs if it failed, or if nothing was timed."""

    forward: Cost | None = None
    step: Cost | None = None
    error: str | None = None


@dataclass(frozen=True, repr=False)
class Comparison:
    stock: Side
    addplug: Side
    differences: Mapping[str, float]
    _has_backward: bool
    _launcher: str
    _graphs: int
    _notes: tuple[str, ...]

    def __repr__(self) -> str:
        table = [("", "stock", "addplug", "stock / addplug"), *self._rows()]
        first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
        lines = [
            "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
            for name, *cells in table
        ]
        blocks = [lines if len(lines) > 1 else [], [*self._notes, *self._verdict()]]
        return "\n\n".join("\n".join(block) for block in blocks if block)

    def _rows(self) -> Iterator[tuple[str, ...]]:
        phases = {"Forward": (self.stock.forward, self.addplug.forward)}
        if self._has_backward:
            phases["Forward and backward"] = self.stock.step, self.addplug.step
        for phase, costs in phases.items():
            if any(costs):
                yield phase, "", "", ""
                for field, (title, style) in _FIGURES.items():
                    stock, ours = (cost and getattr(cost, field) for cost in costs)
                    cells = ("-" if x is None else format(x, style) for x in (stock, ours))
                    yield f"  {title}", *cells, f"{stock / ours:.2f}" if stock and ours else "-"
        if self.differences:
            yield "Difference from stock", "", "", ""
        for kind, distance in self.differences.items():
            yield f"  {kind}", "", f"{distance:.1e}" if distance else "0", ""

    def _verdict(self) -> Iterator[str]:
        sides = {"stock": self.stock, "addplug": self.addplug}
        for name, side in sides.items():
            if side.error:
                yield f"Under {name} it failed: {printable(side.error)}"
        steps = {name: side.step for name, side in sides.items() if side.step}
        for name, step in steps.items():
            share = min(step.device_us / step.wall_us, 1)
            limit = "waits on the host" if step.waits_on_host else "does not wait on the host"
            yield f"Under {name} the step {limit}: the device is busy for {share:.0%} of it."
        if any(step.waits_on_host for step in steps.values()):
            yield _LAUNCH_FASTER[self._launcher]
            if self._graphs > 1:
                yield f"It was compiled as {self._graphs} graphs. `explain` lists any graph breaks."
