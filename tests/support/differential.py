"""Running one random program under the plugin, and judging it against eager in float64."""

import contextlib
import dataclasses
import sys
from unittest.mock import patch

import torch
from torch._inductor.exc import InductorError
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.fx.experimental.symbolic_shapes import ConstraintViolationError

from inductor_addplug import report
from inductor_addplug.hardware import tiles
from inductor_addplug.inductor.tuning import Tuner
from support.bounds import checked_accesses
from support.harness import DEVICE, TOLERANCE, copies, exact_copies, plugged, with_card
from support.pass_checks import checked_passes

STOCK = {"addplug.disable": "all", "cpu_backend": "triton"}


# Its thresholds lie among the sizes of the programs, so that a later call may cross them.
_SMALL_CARD = {
    **{"sm_count": 2, "long_radix_sort_entries": 0, "sparse_cells": 256},
    **{"split_row_words": 64, "split_column_length": 32, "stock_loop_elements": 0},
    **{"split_transposing_length": 32, "small_transposing_elements": 0},
    **{"python_launch": 0.001, "sort_latency": 0.002, "radix_latency": 0.002},
}


def verify(program, **options):
    """Asserts that each call of the program gives eager's results. Returns its sites."""
    try:
        return _verify(program, options)
    except ConstraintViolationError:
        # Tracing and stock's kernels make guards too. Then the bounds are not ours to keep.
        try:
            _verify(program, options | STOCK)
        except (ConstraintViolationError, InductorError, AssertionError):
            return _verify(dataclasses.replace(program, bounded=False), options)
        raise


def _verify(program, options):
    options = options | {"addplug.force": program.force, "triton.autotune_pointwise": False}
    options |= {"fallback_random": True} if program.draws else {}
    changing = _unsaved_inputs(program, options) if program.changes_inputs else ()
    compiled, stock = _compile(program, options), _compile(program, options | STOCK)
    with _planning(program), checked_accesses(), checked_passes(), report.collecting() as found:
        if program.is_mistake:
            with contextlib.suppress(RuntimeError, IndexError):
                compiled(*_arguments(program, 0))
                raise AssertionError("eager rejects this program")
            return []
        strides = []
        for call in range(program.calls):
            got = program.observe(compiled, _arguments(program, call), changing)
            strides.append((got.strides, _compare(program, call, got, changing).strides))
        # This comes last because it runs stock, whose failure must not hide a wrong value.
        for call, (ours, eager) in enumerate(strides):
            if ours != eager:  # Torch settles them while it traces, and not always as eager does.
                traced = program.observe(stock, _arguments(program, call)).strides
                assert ours == traced, f"call {call}: strides {ours}, eager {eager}"
    return found.sites


def _compile(program, options):
    return plugged(
        program.function(), dynamic=None if program.bounded else program.dynamic, options=options
    )


def _arguments(program, call):
    args = copies(program.arguments(call), lambda storage: storage.to(DEVICE, copy=True))
    for one, arg in zip(program.inputs, args, strict=True) if program.bounded else ():
        for axis, sizes in enumerate(zip(*one.shapes, strict=True)):
            if len(set(sizes)) > 1 and sizes[call] > 1:
                torch._dynamo.mark_dynamic(arg, axis, min=2, max=200_000)
    return args


def _unsaved_inputs(program, options):
    """Those that may change before backward. Stock saves some that eager does not."""
    names = {one.name for one in program.inputs if not one.numbers}
    fn, stock = program.function(), _compile(program, options | STOCK)
    with _planning(program):
        for call in range(program.calls):
            names -= program.saved_inputs(fn, program.arguments(call))
            names -= program.saved_inputs(stock, _arguments(program, call))
    return sorted(names)


def _compare(program, call, got, changing):
    """Returns what eager gave."""
    fn, args = program.function(), program.arguments(call)
    exact_args = exact_copies(args)
    if program.draws:  # Each device has a generator of its own.
        args, exact_args = (
            copies(a, lambda s: s.to(DEVICE, copy=True)) for a in (args, exact_args)
        )
    eager = program.observe(fn, copies(args), changing)
    with _dividing_in_float64():
        exact = program.observe(fn, exact_args, changing)
    # Where inputs overlap, stock returns a view in place of a clone.
    overlaps = any(one.overlaps for one in program.inputs)
    assert overlaps or got.aliases == eager.aliases, (
        f"call {call}: {got.aliases}, eager {eager.aliases}"
    )
    assert got.kinds == eager.kinds, f"call {call}: {got.kinds}, eager {eager.kinds}"
    for number, triple in enumerate(zip(got.results, eager.results, exact.results, strict=True)):
        _judge(*(tensor.cpu() for tensor in triple), program.dtype, f"call {call}, result {number}")
    return eager


def _judge(got, eager, exact, dtype, label):
    """Eager's own error shows how far the program magnifies its roundings."""
    allowed = 0.0
    if got.is_floating_point():
        rounded = exact.to(got.dtype)  # A result too large for its dtype is rightly infinite.
        exact = torch.where(rounded.isinf() & got.isinf(), rounded, exact)
        got, eager, exact = got.double(), eager.double(), exact.double()
        tolerance = TOLERANCE.get(getattr(torch, dtype), TOLERANCE[torch.float32])
        allowed = 2 * tolerance * max(_largest(exact), 1) + 4 * _largest(eager - exact)
    torch.testing.assert_close(
        got, exact, rtol=0, atol=allowed, equal_nan=True, msg=lambda text: f"{label}: {text}"
    )


def _largest(tensor):
    return tensor.nan_to_num(0, 0, 0).abs().max().item() if tensor.numel() else 0


@contextlib.contextmanager
def _dividing_in_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextlib.contextmanager
def _planning(program):
    """Small sizes would otherwise reach few plans, and only the first config of each."""
    candidates, run = tiles.candidates, CachingAutotuner.run

    def chosen(configs, tune):
        if program.tile is None and not program.deterministic:
            return candidates(configs, True)
        return [configs[(program.tile or 0) % len(configs)]]

    def run_twice(tuner, *args, **kwargs):
        """The interpreter times nothing, so this stands in for one of tuning's trial runs."""
        if isinstance(tuner, Tuner) and len(tuner.configs) > 1:
            run(tuner, *tuner.clone_args(*args)[0], **kwargs)
            tuner.reset_to_zero_args(*args)
        return run(tuner, *args, **kwargs)

    with contextlib.ExitStack() as stack:
        if program.few_cores:
            stack.enter_context(with_card(**_SMALL_CARD))
        if program.own_symbols:
            stack.enter_context(torch.fx.experimental._config.patch(use_duck_shape=False))
        for name, module in list(sys.modules.items()):
            if (
                name.startswith("inductor_addplug.")
                and vars(module).get("candidates") is candidates
            ):
                stack.enter_context(patch.object(module, "candidates", chosen))
        if DEVICE == "cpu":
            stack.enter_context(patch.object(CachingAutotuner, "run", run_twice))
        torch.compiler.reset()
        torch.use_deterministic_algorithms(program.deterministic, warn_only=True)
        stack.callback(torch.use_deterministic_algorithms, False)
        yield
