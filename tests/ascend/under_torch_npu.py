"""Compiles programs on `npu` tensors through torch_npu, in a process of its own. Prints JSON.

Usage: under_torch_npu.py RELEASE_FOLDER FIRST_IMPORT BACKEND
"""

import contextlib
import importlib
import json
import re
import sys
from unittest.mock import patch

import no_cann

folder, first_import, backend = sys.argv[1:]
no_cann.install(folder)
importlib.import_module(first_import)

import torch  # noqa: E402
import torch.nn.functional as F  # noqa: E402
import torch_npu  # noqa: E402
from torch._inductor.graph import GraphLowering  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map_only  # noqa: E402

from inductor_addplug import (  # noqa: E402
    ops,
    report,
)
from inductor_addplug.hardware.targets import target_of  # noqa: E402
from inductor_addplug.workarounds import interpreter  # noqa: E402

CPU = torch.device("cpu")
aten = torch.ops.aten


class Generated(BaseException):
    pass


def stop_at_the_code(lowering):
    raise Generated(lowering.module, lowering.codegen()[0].value)


class OnCpu(torch.fx.Interpreter):
    def call_function(self, target, args, kwargs):
        args, kwargs = tree_map_only(torch.device, lambda _: CPU, (args, kwargs))
        return super().call_function(target, args, kwargs)


def compile_on_npu(fn, *args, **options):
    """What was decided and generated, and whether the final graph gives eager's values on a CPU."""
    torch.compiler.reset()
    options = {"addplug.force": True, "joint_graph_constant_folding": False, **options}
    compiled = torch.compile(fn, backend=backend, options=options, fullgraph=True)
    hollow = [no_cann.hollow(arg.shape, arg.dtype) for arg in args]
    try:
        with (
            patch.object(GraphLowering, "compile_to_module", stop_at_the_code),
            report.collecting() as decided,
        ):
            compiled(*hollow)
    except Generated as generated:
        module, code = generated.args
    inputs = [
        next(a.clone() for a in args if (a.shape, a.dtype) == (fake.shape, fake.dtype))
        for fake in (node.meta["val"] for node in module.graph.find_nodes(op="placeholder"))
    ]
    pairs = zip(OnCpu(module).run(*inputs), tree_leaves(fn(*args)), strict=True)
    calls = code[code.index("def call(") :]
    return {
        "sites": [[site.op, site.template, *site.fused] for site in decided.sites],
        "reasons": [site.reason for site in decided.sites],
        "calls": re.findall(r"torch\.ops\.(\w+\.\w+)\.\w+\(", calls)
        + re.findall(r"(triton)\w+\.run\(", calls),
        "narrows": "torch.int32" in calls,
        "right": all(a.dtype == b.dtype and torch.allclose(a, b, 1e-4, 1e-4) for a, b in pairs),
    }


def propagate(x, edges, weight):
    messages = x[edges[0]] * torch.ops.npu._npu_dtype_cast(weight, torch.float32)
    return F.gelu(torch.zeros_like(x).index_add(0, edges[1], messages))


def programs():
    x, ids, column = torch.randn(9, 16), torch.randint(9, (9,)), torch.randn(9, 1)
    yield "propagate", propagate, x, torch.randint(9, (2, 20)), torch.rand(20, 1).half()
    yield "int64 cumsum", lambda n: n.cumsum(0), torch.full((5,), 2**40)
    yield "reverse scan", lambda x: (x * 2).flip(1).cumsum(1).flip(1).relu(), x
    yield "function scan", lambda x: ops.scan(x, 0, torch.maximum), x
    yield "embedding backward", lambda g, i: aten.embedding_dense_backward(g, i, 9, 2, True), x, ids
    yield "in place", lambda t, i, c: t.index_add_(0, i, c.expand(9, 16)), x, ids, column
    yield "row add", lambda x, c: torch.tanh(ops.row_expand_add(x, c)), x, column
    yield "block add", ops.row_expand_add, x, torch.randn(9, 8)
    yield "add and reduction", lambda x, c: (x + c).amax(1), x, column
    yield "float64", lambda x: x.cumsum(0), x.double()


torch.library.impl("npu::_npu_dtype_cast", "CPU", lambda x, dtype: x.to(dtype))
no_cann.finish(torch_npu.npu)
interpreter.install()
results = {name: compile_on_npu(*program) for name, *program in programs()}
long_sum = lambda n: n.cumsum(0), torch.full((5,), 2**40)
results["left to torch_npu"] = compile_on_npu(*long_sum, **{"addplug.disable": "scan"})

torch_npu._inductor.lowering_patch.restore_inductor_baseline()  # as a change of back end does
theirs = torch._inductor.config.post_grad_custom_post_pass
with patch.object(type(theirs), "__call__") if theirs else contextlib.nullcontext() as called:
    results["after a reset"] = compile_on_npu(*long_sum)
results["their pass"] = theirs and {"name": type(theirs).__name__, "calls": called.call_count}
results["cores"] = target_of(torch.device("npu", 0)).cores
print(json.dumps(results))
