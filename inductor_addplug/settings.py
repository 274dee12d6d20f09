"""The user's settings. An `addplug.*` option beats its `ADDPLUG_*` variable."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

FAMILIES = ("add", "scatter", "scan")
TARGETS = ("ascend-a2", "ascend-a3", "ascend-a5")
OPTION_PREFIX = "addplug."
_PRIVATE_STRATEGY = "addplug._strategy"
_ON, _OFF = ("1", "true", "on", "yes"), ("0", "false", "off", "no", "")


@dataclass(frozen=True)
class Settings:
    disable: tuple[str, ...] = ()
    # The public `force` sets both: no site is declined for speed, and launches count for nothing.
    takes_all: bool = False
    as_if_large: bool = False
    target: str | None = None
    # Tests and the calibration pin a scatter's strategy, by its class, wherever that can serve.
    strategy: str | None = None
    launcher: str = "python"  # or "cpp_wrapper" or "cuda_graphs"; see `with_launcher`
    # These follow torch's own switches. See `with_torch_modes`.
    stock_checks_indices: bool = True
    deterministic: bool = False
    batch_invariant: bool = False


def parse_switch(origin: str, value: Any) -> bool:
    word = _word(int(value) if value in (0, 1) else value)
    if word not in (*_ON, *_OFF):
        raise ValueError(
            f"{origin} is {value!r}; valid values are {', '.join(_ON)} and {', '.join(_OFF[:-1])}"
        )
    return word in _ON


def _word(value: Any) -> str:
    return str(value).strip().lower()


def _parse_families(origin: str, value: Any) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple | set) else [value]
    names = " ".join(map(_word, items)).replace(",", " ").split()
    if len(names) == 1 and names[0] in (*_ON, "all", *_OFF, "none"):
        return FAMILIES if names[0] in (*_ON, "all") else ()
    if any(name not in FAMILIES for name in names):
        raise ValueError(f"{origin} is {value!r}; valid families are {', '.join(FAMILIES)}")
    return tuple(family for family in FAMILIES if family in names)


def _parse_target(origin: str, value: Any) -> str | None:
    word = _word(value)
    if word not in (*TARGETS, *_OFF, "none"):
        raise ValueError(f"{origin} is {value!r}; valid targets are {', '.join(TARGETS)}")
    return word if word in TARGETS else None


_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "disable": _parse_families,
    "force": parse_switch,
    "target": _parse_target,
}


def split_options(options: Mapping[str, Any] | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options that are ours, and those that are Inductor's."""
    options = options or {}
    ours = {name: value for name, value in options.items() if name.startswith(OPTION_PREFIX)}
    return ours, {name: value for name, value in options.items() if name not in ours}


def read_settings(options: Mapping[str, Any]) -> Settings:
    options = dict(options)
    strategy = options.pop(_PRIVATE_STRATEGY, None)
    variables = {name: value for name, value in os.environ.items() if name.startswith("ADDPLUG_")}
    values = {}
    for given, spellings in (
        (variables, {f"ADDPLUG_{field.upper()}": field for field in _PARSERS}),
        (options, {OPTION_PREFIX + field: field for field in _PARSERS}),
    ):
        for name, value in given.items():
            if name not in spellings:
                raise ValueError(f"unknown setting {name}; valid ones are {', '.join(spellings)}")
            values[spellings[name]] = (name, value)
    fields = {field: _PARSERS[field](*given) for field, given in values.items()}
    force = fields.pop("force", False)
    return Settings(**fields, takes_all=force, as_if_large=force, strategy=strategy)


def with_launcher(settings: Settings, patches: Mapping[str, Any]) -> Settings:
    """Notes who will launch the kernels. Inductor changes these options while it compiles."""
    from torch._inductor import config

    if patches.get("triton.cudagraphs", config.triton.cudagraphs):
        return replace(settings, launcher="cuda_graphs")
    if patches.get("cpp_wrapper", config.cpp_wrapper):
        return replace(settings, launcher="cpp_wrapper")
    return settings


def with_torch_modes(settings: Settings) -> Settings:
    """Reads the modes that are in force now. Backward may be compiled long after forward."""
    import torch
    from torch._inductor import config

    batch_invariant = bool(getattr(config, "batch_invariant", False))  # Older releases lack it.
    switches = torch.are_deterministic_algorithms_enabled(), config.deterministic, batch_invariant
    return replace(
        settings,
        stock_checks_indices=config.assert_indirect_indexing,
        deterministic=any(switches),
        batch_invariant=batch_invariant,
    )
