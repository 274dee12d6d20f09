"""A seeded share of the random programs. `hunt.py` runs as many as one likes."""

import pytest
from differential import verify
from programs import sample


@pytest.mark.parametrize("number", range(10))
def test_a_random_program(number):
    program = sample(number)
    print(program.source, program, sep="\n")
    verify(program)
