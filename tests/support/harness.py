"""Running a function under the plugin and judging it against eager in float64."""

import contextlib
import os
import re
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

import torch
from torch._dynamo.utils import counters
from torch._inductor.graph import GraphLowering
from torch.utils._pytree import tree_leaves, tree_map_only

from inductor_addplug import backend, hooks, report
from inductor_addplug.hardware.costs import Costs
from inductor_addplug.hardware.targets import Gpu

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FORCE = {"addplug.force": True}
FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
DTYPES = [*FLOATS, *INTEGERS, torch.bool]
# One rounding for half precision; room for a sum's reordering otherwise.
TOLERANCE = {
    torch.float64: 1e-12,
    torch.float32: 1e-5,
    torch.float16: 2**-10,
    torch.bfloat16: 2**-7,
}


def rand(*shape, dtype=torch.float32):
    if dtype.is_floating_point:
        return torch.randn(shape, device=DEVICE).to(dtype)
    if dtype == torch.bool:
        return torch.rand(shape, device=DEVICE) < 0.2
    limit = min(torch.iinfo(dtype).max, 2**50)
    return torch.randint(-limit if dtype.is_signed else 0, limit, shape, device=DEVICE).to(dtype)


def picks(high, *shape, dtype=torch.int64):
    return torch.randint(high, shape, device=DEVICE, dtype=dtype)


def skewed(high, count):
    """Indices of which about half name one row."""
    return (torch.rand(count, device=DEVICE) ** 6 * high).long()


@dataclass
class Run:
    outputs: list
    code: str

    @property
    def kernels(self):
        """Those that run at the sizes of the first call."""
        return [name for name in re.findall(r"(\w+)\.run\(", self.code) if "_idle_" not in name]

    @property
    def templates(self):
        return re.findall(r"triton_addplug_(\w+)_\d+", " ".join(self.kernels))


@contextlib.contextmanager
def generated_code():
    modules = []
    with patch.object(GraphLowering, "save_output_code", modules.append):
        yield modules


@contextlib.contextmanager
def decisions():
    """Those of backward too, which a GPU would compile on another thread."""
    with report.collecting() as found, torch.autograd.set_multithreading_enabled(False):
        yield found


def compilations():
    return counters["stats"]["unique_graphs"]


def copies(args, convert=lambda storage: storage.clone()):
    """Copies that keep strides and sharing."""
    storages = {}

    def copy(tensor):
        tensor = tensor.detach()
        key = tensor.untyped_storage().data_ptr(), tensor.dtype
        if key not in storages:
            storages[key] = convert(whole_storage(tensor))
        return (
            storages[key]
            .as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
            .detach()
        )

    return tree_map_only(torch.Tensor, copy, args)


def whole_storage(tensor):
    return tensor.new_empty(0).set_(tensor.untyped_storage())


def exact_copies(args):
    return copies(
        args, lambda s: s.to("cpu", torch.float64 if s.is_floating_point() else s.dtype, copy=True)
    )


def cotangents(outputs):
    """The same numbers in every run, whatever the outputs' dtype and the default one."""
    generator = torch.Generator().manual_seed(1)
    draws = (torch.randn(o.shape, generator=generator, dtype=torch.float32) for o in outputs)
    return [draw.bfloat16().to(output) for draw, output in zip(draws, outputs, strict=True)]


def observe(fn, args, grad):
    """The outputs, and all else that a call yields: gradients and the inputs' memory afterwards."""
    inputs = [leaf for leaf in tree_leaves(args) if torch.is_tensor(leaf)]
    leaves = [tensor.requires_grad_() for tensor in inputs if grad and tensor.is_floating_point()]
    outputs = tree_leaves(fn(*args))
    rest = []
    if grad:
        live = [output for output in outputs if output.requires_grad]
        rest += torch.autograd.grad(live, leaves, cotangents(live), materialize_grads=True)
    rest += [whole_storage(tensor.detach()) for tensor in inputs]
    return [output.detach() for output in outputs], rest


def assert_matches(got, exact, slack=1):
    got, exact = got.cpu(), exact.cpu()
    if not got.is_floating_point():
        torch.testing.assert_close(got, exact, rtol=0, atol=0)
        return
    finite = exact[exact.isfinite()].abs()
    scale = finite.double().mean().item() if finite.numel() else 0
    tolerance = TOLERANCE[got.dtype] * slack
    torch.testing.assert_close(
        got.double(), exact.double(), rtol=tolerance, atol=tolerance * scale, equal_nan=True
    )


def compare(compiled, fn, args, *, grad=False, slack=1):
    with generated_code() as modules:
        outputs, rest = observe(compiled, copies(args), grad)
    eager, _ = observe(fn, copies(args, lambda storage: storage.to("cpu", copy=True)), False)
    exact_outputs, exact_rest = observe(fn, exact_copies(args), grad)
    for got, want in zip(outputs, eager, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if got.numel():
            strides = zip(got.shape, got.stride(), want.stride(), strict=True)
            assert all(a == b for size, a, b in strides if size > 1), (got.stride(), want.stride())
    for got, exact in zip([*outputs, *rest], [*exact_outputs, *exact_rest], strict=True):
        assert_matches(got, exact, slack)
    return Run(outputs, "\n".join(modules))


def plugged(fn, *, options=FORCE, **kwargs):
    return torch.compile(fn, backend="addplug", options=options, fullgraph=True, **kwargs)


def check(fn, *args, runs, grad=False, slack=1, **kwargs):
    """Asserts eager's result, and that the template named `runs` (None: none of ours) ran."""
    run = compare(plugged(fn, **kwargs), fn, args, grad=grad, slack=slack)
    assert runs in run.templates if runs else not run.templates, run.kernels
    return run


def pinned(strategy):
    """Options that give each scatter this strategy, by the name of its class, if it can serve."""
    return {**FORCE, "addplug._strategy": strategy}


@contextlib.contextmanager
def with_card(**changes):
    """Makes plans see a card that differs from the real one. A cost may be given by its name."""
    costs = {name: changes.pop(name) for name in list(changes) if hasattr(Costs, name)}
    target_of = hooks.target_of

    def changed(*args):
        target = target_of(*args)
        if not isinstance(target, Gpu):
            return target
        return replace(target, costs=replace(target.costs, **costs), **changes)

    # No key of a cache knows of the change.
    with (
        patch.object(hooks, "target_of", changed),
        patch.object(backend, "_cache_key", lambda *_: None),
    ):
        yield


def environment(**changes):
    """For a process that imports `support`. A variable given as None is unset."""
    paths = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **changes}
    return {name: value for name, value in env.items() if value is not None}


def python(*args, **env):
    """Runs Python in a process of its own."""
    command = [sys.executable, *args]
    return subprocess.run(command, env=environment(**env), capture_output=True, text=True)
