"""The strategies of a scatter, each with what its plan has settled."""

from dataclasses import dataclass

from .problem import Region

# In each strategy, `large` says whether the measures that pay only on large inputs are taken.


@dataclass(frozen=True)
class SingleLaunch:
    reason: str
    in_place: bool = False  # The first entry of each row updates it, and no other row is visited.


@dataclass(frozen=True)
class Atomics:
    reason: str
    large: bool
    tune: bool
    replicas: int = 1
    direct: bool = False  # They go to the result itself, not to an accumulator.
    in_stock_loop: bool = False  # Stock writes their kernel, in place of our template.


@dataclass(frozen=True)
class PrivateReplicas:
    reason: str
    replicas: int


@dataclass(frozen=True)
class Detour:
    """A plan that needs no ordering. A call takes it if its sizes lie in one of the regions."""

    plan: Atomics | PrivateReplicas
    regions: tuple[Region, ...]


@dataclass(frozen=True)
class Segments:
    reason: str
    large: bool
    tune: bool
    hoists_apart: bool  # Storing per-entry values in sorted order is worth a launch of its own.
    detour: Detour | None = None


@dataclass(frozen=True)
class TouchedRows:
    reason: str
    large: bool
    hoists_apart: bool
    tune: bool = False  # Tuning would copy the table.
    detour: Detour | None = None


@dataclass(frozen=True)
class Count:
    reason: str
    detour: Detour | None = None


@dataclass(frozen=True)
class Ranks:
    reason: str


@dataclass(frozen=True)
class Replay:
    reason: str


Ordered = Segments | Count | Ranks | Replay  # These read the ordering that their index shares.
Unordered = SingleLaunch | Atomics | PrivateReplicas | TouchedRows
InPlace = SingleLaunch | Atomics | TouchedRows
ScatterPlan = Ordered | Unordered
