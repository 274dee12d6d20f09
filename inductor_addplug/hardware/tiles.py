"""Arithmetic on tile sizes, which Triton wants as powers of two."""

from collections.abc import Sequence

Config = dict[str, int]  # a template's constants, and `num_warps`


def ceil_pow2(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def floor_pow2(value: int) -> int:
    return 1 << (max(value, 1).bit_length() - 1)


def clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))


def size_ranges(now: int, ends: Sequence[int]) -> list[tuple[int, int | None]]:
    """A typical size and the end of each range, of which the last has none."""
    typical = [*ends, 4 * max(ends, default=0)]
    typical[sum(end < now for end in ends)] = now
    return list(zip(typical, [*ends, None], strict=True))


def candidates(configs: list[Config], tune: bool) -> list[Config]:
    """The distinct configs, or only the first where tuning is unwanted."""
    distinct = [config for i, config in enumerate(configs) if config not in configs[:i]]
    return distinct if tune else distinct[:1]
