"""A long search for wrong answers: `python tests/hunt.py 1000 3000` runs those programs.

It goes on past a failure, and prints the program and the error. `python tests/hunt.py 1234 1235`
repeats one. A GPU draws larger programs from the same numbers.
"""

import argparse
import dataclasses
import json
import logging
import os
import sys
import traceback
import warnings
from collections import Counter

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported.

from support import fast_interpreter
from support.differential import STOCK, verify
from support.programs import sample


def outcome(program, **options):
    """The program's sites, or else the error's text and its type."""
    try:
        return verify(program, **options), None, None
    except Exception as error:  # noqa: BLE001 (whatever it is, it is the finding)
        return [], traceback.format_exc()[-3000:], type(error)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("end", type=int)
    parser.add_argument("--steps", type=int, default=5, help="the most that a program takes")
    limits = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("torch._guards").setLevel(logging.CRITICAL)  # It logs each broken bound.
    torch.set_num_threads(1)
    if not torch.cuda.is_available():
        fast_interpreter.install()

    totals, templates = Counter(), Counter()
    for number in range(limits.first, limits.end):
        program = sample(number, limits.steps)
        sites, error, error_type = outcome(program)
        stock_error_type = error and "CUDA error" not in error and outcome(program, **STOCK)[2]
        if stock_error_type:
            # These two checks run stock, whose failure must not hide one of ours.
            sites, error, error_type = outcome(
                dataclasses.replace(program, changes_inputs=False, bounded=False)
            )
        ours = [site.template for site in sites if site.template]
        totals.update(programs=1, sites=len(sites), ours=len(ours))
        templates.update(ours)
        if error:
            # That stock cannot run a program is no excuse for a wrong value of ours.
            is_stocks = "CUDA error" not in error and stock_error_type is error_type
            kind = "stock_fails_too" if is_stocks else "failures"
            totals[kind] += 1
            print(f"## {kind}: program {number}", program.source, program, error, sep="\n")
        print("totals", json.dumps(totals | templates), flush=True)
        if "CUDA error" in (error or ""):  # The process cannot use the device again.
            break
    return bool(totals["failures"])


if __name__ == "__main__":
    sys.exit(main())
