"""Ascend: torch_npu's set-up for one compilation, and the pass that hands sites to `npu/`."""

import contextlib
import importlib.metadata
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch._inductor.virtualized import V
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from . import lowerings, report, survey
from .graph.nodes import device_of
from .hardware.targets import Ascend, target_of
from .inductor.retarget import left_to_aten
from .npu import adds, runtime, scans, scatters
from .npu.expressions import CHIP_DTYPES
from .npu.fusion import DECLINED
from .report import Refusal
from .settings import Settings
from .workarounds.flip_of_reshape import store_before_flips


@contextlib.contextmanager
def prepared(module: GraphModule, patches: Mapping[str, Any]) -> Iterator[None]:
    """What torch_npu wraps round stock's backend, if this graph has a tensor on an NPU.

    It registers the device with Inductor and installs passes of its own, which ours then follow.
    """
    examples = tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
    if not any(isinstance(t, torch.Tensor) and t.device.type == "npu" for t in examples):
        yield
        return
    if problem := unsupported_reason():
        raise RuntimeError(problem)
    from torch_npu.utils import _dynamo as vendor

    with vendor._NpuBackendScope(vendor._resolve_npu_backend(patches.get("npu_backend"))):
        yield


def unsupported_reason() -> str | None:
    """What is missing for kernels to run on an NPU, if anything."""
    needs = {
        "torch_npu": "torch_npu: install this package's `npu` extra, and Huawei's CANN toolkit",
        "triton.backends.ascend": "triton-ascend: install it in place of triton",
    }
    if not os.environ.get("ASCEND_HOME_PATH"):
        return (
            "addplug needs CANN for an NPU, but ASCEND_HOME_PATH is unset: "
            "install Huawei's CANN toolkit, and source its set_env.sh"
        )
    if _is_triton_ascend_overwritten():
        return (
            "another Triton has overwritten triton-ascend: "
            "uninstall both, and then install triton-ascend alone"
        )
    for module, advice in needs.items():
        try:
            importlib.import_module(module)
        except ImportError as error:
            return f"on an NPU addplug needs {advice} ({error})"
    return None


def _is_triton_ascend_overwritten() -> bool:
    """Both packages install into `triton/`. What is left of the Ascend one may still import."""
    files = (
        file
        for package in importlib.metadata.distributions(name="triton-ascend")
        for file in package.files or ()
        if file.as_posix() == "triton/__init__.py"
    )
    return any(len(file.read_binary()) != file.size for file in files)


def claim(graph: Graph, settings: Settings) -> None:
    """Scatters and scans go first, and take the adds beside them along."""
    _claim_all(graph, settings, "scatter", "scan")
    # A subgraph may be a function that must stay pointwise, such as a scan's.
    if "original_output_strides" in graph.output_node().meta:
        _claim_all(graph, settings, "add")
    survey.see_ascend_calls(graph)
    store_before_flips(graph, runtime.OPERATORS)


_CLAIMS: dict[str, Callable[[Any, Ascend, Settings], Refusal | None]] = {
    "add": adds.claim,
    "scatter": scatters.claim,
    "scan": scans.claim,
}


def _claim_all(graph: Graph, settings: Settings, *families: str) -> None:
    for node in list(graph.nodes):
        if node._erased or (family := lowerings.family_of(node) or "") not in families:
            continue
        if not isinstance(chip := target_of(device_of(node), settings), Ascend):
            continue
        survey.see_sites([node])
        if refusal := _refusal(node, family, settings):
            _decline(node, refusal)
            continue
        # Once rewritten, a scatter has no operator of torch_npu's to go back to.
        own = replace(settings, takes_all=True) if node.target in lowerings.REWRITES else settings
        for part in lowerings.rewrite(node):
            survey.see_sites([part])
            site = lowerings.FORMS[part.target].read(part)
            if refusal := site if isinstance(site, Refusal) else _CLAIMS[family](site, chip, own):
                _decline(part, refusal)


def _decline(node: Node, refusal: Refusal) -> None:
    node.meta[DECLINED] = True
    report.record(node, None, refusal.reason)


def _refusal(node: Node, family: str, settings: Settings) -> Refusal | None:
    if family in settings.disable:
        return Refusal.disabled(family)
    if V.aot_compilation:
        return Refusal("AOTInductor cannot package our Ascend kernels")
    for fake in tree_leaves([near.meta.get("val") for near in (node, *node.all_input_nodes)]):
        if isinstance(fake, torch.Tensor) and fake.dtype not in CHIP_DTYPES:
            return Refusal(f"Ascend has no {fake.dtype}")
    return left_to_aten(node)
