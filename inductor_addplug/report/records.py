"""What a report holds."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from .printing import format_report


@dataclass(frozen=True)
class Refusal:
    reason: str  # after a semicolon, what the user could change, if anything

    @classmethod
    def disabled(cls, family: str) -> "Refusal":
        return cls(f"the {family} family is disabled; see ADDPLUG_DISABLE and addplug.disable")


@dataclass(frozen=True)
class Site:
    op: str
    source: str
    template: str | None
    reason: str
    fused: tuple[str, ...] = ()
    # `explain` fills these in. They describe the decision above, so equality leaves them out.
    family: str = field(default="", compare=False)
    place: str = field(default="", compare=False)
    backward: bool = field(default=False, compare=False)
    ours: bool = field(default=False, compare=False)
    sizes: Mapping[str, int | None] | None = field(default=None, compare=False)
    launches: int | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Finding:
    """Something that keeps work from our kernels, though it is not a site."""

    what: str
    place: str
    advice: str


@dataclass
class Report:
    sites: list[Site] = field(default_factory=list)
    left_in_aten: tuple[Finding, ...] = field(default=(), compare=False)
    graph_breaks: tuple[Finding, ...] = field(default=(), compare=False)

    def __str__(self) -> str:
        return format_report(self)

    __repr__ = __str__
