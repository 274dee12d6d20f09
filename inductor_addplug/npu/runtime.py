"""The operators that stand for kernels in a graph, and that launch them."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._inductor.codecache import PyCodeCache

from .accesses import Layout
from .ordering import last_entries, sort_entries
from .plan import Plan, Planner, out_of_bounds
from .rendering import KernelCall
from .scan_plans import ScanPlanner
from .scatter_plans import ScatterPlanner
from .spec import from_text

_PLANNERS: dict[str, tuple[type[Planner], Any]] = {
    "add_tiles": (Planner, Planner.add),
    "atomic_rows": (ScatterPlanner, ScatterPlanner.atomics),
    "sorted_segments": (ScatterPlanner, ScatterPlanner.segments),
    "serial_fetch_add": (ScatterPlanner, ScatterPlanner.segments),
    "scan_steps": (ScanPlanner, ScanPlanner.scan),
    "sum_tiles": (ScanPlanner, ScanPlanner.scan),
}
_spec = functools.cache(from_text)


def _allocate(
    spec: str, inputs: Sequence[Tensor], extents: Any, layouts: Sequence[Any], device: torch.device
) -> list[Tensor]:
    outputs = []
    for dtype, rank in _spec(spec).outputs:
        sizes, strides, layouts = layouts[:rank], layouts[rank : 2 * rank], layouts[2 * rank :]
        outputs.append(torch.empty_strided(sizes, strides, dtype=dtype, device=device))
    return outputs


def _run(
    spec: str, inputs: Sequence[Tensor], extents: Any, layouts: Sequence[int], device: torch.device
) -> list[Tensor]:
    outputs = _allocate(spec, inputs, extents, layouts, device)
    _execute(spec, inputs, extents, {f"out{n}": out for n, out in enumerate(outputs)}, device)
    return outputs


def _update(table: Tensor, spec: str, inputs: Sequence[Tensor], extents: Sequence[int]) -> None:
    address = table.untyped_storage().data_ptr()
    apart = [x.clone() if x.untyped_storage().data_ptr() == address else x for x in inputs]
    _execute(spec, apart, extents, {"totals": table}, table.device)


def _execute(
    spec: str,
    inputs: Sequence[Tensor],
    extents: Sequence[int],
    written: Mapping[str, Tensor],
    device: torch.device,
) -> None:
    tensors = by_name(inputs, written)
    layouts = tuple((name, Layout(t.shape, t.stride())) for name, t in tensors.items())
    plan = _plan(spec, tuple(extents), layouts)
    for name, (size, dtype) in plan.workspaces.items():
        tensors[name] = torch.empty(size, dtype=dtype, device=device)
    if plan.zeroed:
        tensors[plan.zeroed].zero_()
    if plan.checks:
        tensors["flag"] = torch.zeros(1, dtype=torch.int32, device=device)
    if plan.sorted_by:
        tensors |= sort_entries(plan, {a: extents[a] for a in _spec(spec).walked}, tensors)
    # Triton launches on the current card, and torch_npu 2.11 does not switch to the tensors' own.
    with torch.accelerator.device_index(device.index):
        for launch in plan.launches:
            # Triton-Ascend reads and writes bools only as bytes.
            given = (tensors[name] for name in launch.tensors)
            start(launch, [t.view(torch.int8) if t.dtype == torch.bool else t for t in given])
    if _spec(spec).template == "serial_fetch_add" and "out1" in tensors:
        last_entries(tensors, out=tensors["out1"])
    if plan.checks and (number := int(tensors["flag"])):
        raise out_of_bounds(plan.checks[number - 1])


def by_name(inputs: Sequence[Tensor], written: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {**written, **{f"in{number}": tensor for number, tensor in enumerate(inputs)}}


def count_launches(spec: str, extents: Sequence[int], layouts: Mapping[str, Layout]) -> int:
    """The kernels and fills of one call. Its sort counts as one, though it takes several."""
    plan = _plan(spec, tuple(extents), tuple(layouts.items()))
    return len(plan.launches) + sum(map(bool, (plan.zeroed, plan.checks, plan.sorted_by)))


@functools.lru_cache(maxsize=4096)
def _plan(spec: str, extents: Sequence[int], layouts: Sequence[tuple[str, Layout]]) -> Plan:
    kind, fill_in = _PLANNERS[_spec(spec).template]
    planner = kind(_spec(spec), extents, dict(layouts))
    fill_in(planner)
    return planner.plan


@functools.cache
def _kernel(name: str, source: str) -> Any:
    return getattr(PyCodeCache.load(source), name)


def start(launch: KernelCall, tensors: Sequence[Tensor]) -> None:
    _kernel(launch.name, launch.source)[(launch.programs,)](*tensors, *launch.numbers)


def _define(name: str, schema: str, body: Any, fake: Any, *tags: torch.Tag) -> Any:
    # The kernels take any strides.
    torch.library.define(f"addplug::{name}", schema, tags=(torch.Tag.flexible_layout, *tags))
    torch.library.impl(f"addplug::{name}", "CompositeExplicitAutograd", body)
    torch.library.register_fake(f"addplug::{name}", fake)
    return getattr(torch.ops.addplug, name).default


_MAKES = "(str job, Tensor[] inputs, SymInt[] extents, SymInt[] layouts, Device device) -> Tensor[]"
_UPDATES = "(Tensor(a!) table, str job, Tensor[] inputs, SymInt[] extents) -> ()"
_WAITS = torch.Tag.cudagraph_unsafe  # for the flag of a bad index, which no captured graph can

run = _define("ascend_run", _MAKES, _run, _allocate)
run_indexed = _define("ascend_run_indexed", _MAKES, _run, _allocate, _WAITS)
update = _define("ascend_update", _UPDATES, _update, lambda *_: None, _WAITS)
OPERATORS = (run, run_indexed)
