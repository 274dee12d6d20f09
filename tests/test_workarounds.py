"""Stock has each fault that we work round, in just the releases that we say.

A failure on a new release of torch or Triton means that a fault's `fixed_in` must be set. That
the plugin is right all the same is tested with each feature.
"""

import functools
import json

import pytest
from support.harness import python
from support.stock_faults import INTERPRETED, OFFLINE

from inductor_addplug.workarounds import faults

pytestmark = pytest.mark.slow

FAULTS = {name: one for name, one in vars(faults).items() if isinstance(one, faults.Fault)}


@functools.cache
def shown(is_interpreted):
    group = INTERPRETED if is_interpreted else OFFLINE
    names = [name for reproductions in group.values() for name in reproductions]
    env = {"TRITON_INTERPRET": "1" if is_interpreted else None, "CUDA_VISIBLE_DEVICES": ""}
    done = python("-m", "support.stock_faults", *names, **env)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.xdist_group("stock_faults")
@pytest.mark.parametrize("name", FAULTS)
def test_stock_has_the_fault_where_we_expect_it(name):
    found = [shown(name in INTERPRETED)[one] for one in (INTERPRETED | OFFLINE)[name]]
    assert any(found) == FAULTS[name].is_present
