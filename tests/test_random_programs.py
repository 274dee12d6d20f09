"""A seeded share of the random programs. `hunt.py` runs as many as one likes."""

from dataclasses import replace
from unittest.mock import patch

import jinja2
import pytest
from support import differential
from support.differential import verify
from support.harness import DEVICE, plugged
from support.programs import Input, sample

from inductor_addplug.inductor import rendering
from inductor_addplug.inductor.definitions import _Definition


@pytest.mark.parametrize(
    "number", [*range(5), *(pytest.param(n, marks=pytest.mark.slow) for n in range(5, 10))]
)
def test_a_random_program(number):
    program = sample(number)
    print(program.source, program, sep="\n")
    verify(program)


def test_a_gradient_that_is_off_by_a_hundredth_is_caught():
    x = Input("x0", "float32", ((40, 3),))
    fields = {"lines": ("t0 = x0.cumsum(0)",), "outputs": ("t0",), "inputs": (x,), "calls": 1}
    flags = dict.fromkeys(["changes_inputs", "is_mistake", "dynamic", "bounded"], False)
    program = replace(sample(0), dtype="float32", grad=True, frozen=(), **fields, **flags)

    def spoilt(fn, **options):
        def run(x):
            x.register_hook(lambda gradient: 1.01 * gradient)
            return plugged(fn, **options)(x)

        return run

    verify(program)
    is_caught = pytest.raises(AssertionError, match="result 2")
    with patch.object(differential, "plugged", spoilt), is_caught:
        verify(program)


def misprint(template, right, wrong):
    templates = rendering._TEMPLATES
    text, _, _ = templates.loader.get_source(templates, template)
    assert right in text
    faulty = jinja2.DictLoader({template: text.replace(right, wrong)})
    loader = jinja2.ChoiceLoader([faulty, templates.loader])
    return patch.object(rendering, "_TEMPLATES", templates.overlay(loader=loader))


# Each fault, and a program that it breaks.
FAULTS = {
    "a_step_past_the_end": (lambda: misprint("_tiles.jinja", "p < length", "p <= length"), 97),
    "a_run_added_twice": (lambda: misprint("atomic_rows.py.jinja", "live &= ends", "pass"), 51),
    "tuning_without_copies": (lambda: patch.object(_Definition, "_arguments", lambda *_: []), 101),
}


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU gets other programs")
@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault):
    plant, first = FAULTS[fault]
    with plant(), pytest.raises(Exception, match=r"not close|not equal|access out of bounds"):
        for number in range(first, first + 100):  # further ones, should the generator change
            verify(sample(number))
