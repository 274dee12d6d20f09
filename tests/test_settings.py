"""Settings mean what they say, as people type them."""

import pytest
import torch

from inductor_addplug.autoload import autoload
from inductor_addplug.settings import FAMILIES, Settings, read_settings


@pytest.mark.parametrize(
    ("text", "is_on"),
    [
        *((text, True) for text in ("1", "True", "ON", " yes ")),
        *((text, False) for text in ("0", "", "FALSE", "off", "No")),
    ],
)
def test_a_switch(monkeypatch, text, is_on):
    stock = torch._TorchCompileInductorWrapper
    monkeypatch.setattr(torch, "_TorchCompileInductorWrapper", stock)
    monkeypatch.setenv("ADDPLUG", text)
    monkeypatch.setenv("ADDPLUG_FORCE", text)
    autoload()
    assert (torch._TorchCompileInductorWrapper is not stock) == is_on
    forced = Settings(takes_all=is_on, as_if_large=is_on)
    assert read_settings({}) == read_settings({"addplug.force": text}) == forced


@pytest.mark.parametrize(
    ("given", "families"),
    [
        *(
            (given, ("add", "scan"))
            for given in ("scan add", "Scan, ADD", "add,scan,", ["SCAN", "add"])
        ),
        *((given, FAMILIES) for given in ("all", "1", True)),
        *((given, ()) for given in ("", "none", "off", [])),
    ],
)
def test_families(given, families):
    assert read_settings({"addplug.disable": given}).disable == families


@pytest.mark.parametrize(
    ("given", "target"), [(" Ascend-A2", "ascend-a2"), ("off", None), (None, None)]
)
def test_a_target(given, target):
    assert read_settings({"addplug.target": given}).target == target
