"""The user's settings. An `addplug.*` option beats its `ADDPLUG_*` variable."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

FAMILIES = ("add", "scatter", "scan")
TARGETS = ("ascend-a2", "ascend-a3", "ascend-a5")
OPTION_PREFIX = "addplug."


@dataclass(frozen=True)
class Settings:
    disable: tuple[str, ...] = ()
    force: bool = False
    target: str | None = None


def parse_switch(origin: str, value: Any) -> bool:
    if value in (True, "1"):
        return True
    if value in (False, "0", ""):
        return False
    raise ValueError(f"{origin} is {value!r}; valid values are 0 and 1 (as options: False, True)")


def _parse_families(origin: str, value: Any) -> tuple[str, ...]:
    names = value
    if isinstance(value, str):
        names = [name.strip() for name in value.split(",") if name.strip()]
    if not isinstance(names, list | tuple | set) or any(name not in FAMILIES for name in names):
        raise ValueError(f"{origin} is {value!r}; valid families are {', '.join(FAMILIES)}")
    return tuple(family for family in FAMILIES if family in names)


def _parse_target(origin: str, value: Any) -> str | None:
    if value not in (*TARGETS, "", None):
        raise ValueError(f"{origin} is {value!r}; valid targets are {', '.join(TARGETS)}")
    return value or None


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
    return Settings(**{field: _PARSERS[field](*given) for field, given in values.items()})
