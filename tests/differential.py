"""Running one random program under the plugin, and judging it against eager in float64."""

import contextlib
import dataclasses
import sys
from unittest.mock import patch

import torch
from bounds import checked_accesses
from harness import DEVICE, TOLERANCE, copies, exact_copies, observe, plugged
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from inductor_addplug import lowerings, report, tiles
from inductor_addplug.inductor.tuning import Tuner


def verify(program, **options):
    """Asserts that both calls of the program give eager's results. Returns its sites."""
    fn = program.function()
    options |= {"addplug.force": program.force, "triton.autotune_pointwise": False}
    compiled = plugged(fn, dynamic=program.dynamic, options=options)
    with _planning(program), checked_accesses(), report.collecting() as found:
        for call in range(2):
            args = program.arguments(call)
            on_device = copies(args, lambda storage: storage.to(DEVICE, copy=True))
            got = observe(compiled, on_device, program.grad)
            eager = observe(fn, copies(args), program.grad)
            with _dividing_in_float64():
                exact = observe(fn, exact_copies(args), program.grad)
            for ours, theirs in zip(got[0], eager[0], strict=True):
                kinds = [(tensor.dtype, tensor.shape) for tensor in (ours, theirs)]
                assert kinds[0] == kinds[1], kinds
            results = ([*outputs, *rest] for outputs, rest in (got, eager, exact))
            for number, triple in enumerate(zip(*results, strict=True)):
                _judge(*triple, program.dtype, f"call {call}, result {number}")
    return found.sites


def _judge(got, eager, exact, dtype, label):
    """Eager's own error shows how far the program magnifies its roundings."""
    allowed = 0.0
    if got.is_floating_point():
        got, eager, exact = got.double(), eager.double(), exact.double()
        tolerance = TOLERANCE.get(getattr(torch, dtype), TOLERANCE[torch.float32])
        allowed = 2 * tolerance * max(_largest(exact), 1) + 4 * _largest(eager - exact)
    torch.testing.assert_close(
        got.cpu(), exact, rtol=0, atol=allowed, equal_nan=True, msg=lambda text: f"{label}: {text}"
    )


def _largest(tensor):
    return tensor.nan_to_num(0, 0, 0).abs().max().item()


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
    target_of, candidates = lowerings.target_of, tiles.candidates

    def small_card(*args):
        target = target_of(*args)
        return dataclasses.replace(target, cores=2) if hasattr(target, "cores") else target

    def chosen(configs, tune):
        if program.tile is None and not program.deterministic:
            return candidates(configs, True)
        return [configs[(program.tile or 0) % len(configs)]]

    def run_twice(tuner, *args, **kwargs):
        """The interpreter times nothing, so this stands in for one of tuning's trial runs."""
        if len(tuner.configs) > 1:
            CachingAutotuner.run(tuner, *tuner.clone_args(*args)[0], **kwargs)
            tuner.reset_to_zero_args(*args)
        return CachingAutotuner.run(tuner, *args, **kwargs)

    with contextlib.ExitStack() as stack:
        if program.few_cores:
            stack.enter_context(patch.object(lowerings, "target_of", small_card))
        for name, module in list(sys.modules.items()):
            if (
                name.startswith("inductor_addplug.")
                and vars(module).get("candidates") is candidates
            ):
                stack.enter_context(patch.object(module, "candidates", chosen))
        if DEVICE == "cpu":
            stack.enter_context(patch.object(Tuner, "run", run_twice))
        torch.compiler.reset()
        torch.use_deterministic_algorithms(program.deterministic, warn_only=True)
        stack.callback(torch.use_deterministic_algorithms, False)
        yield
