"""What `test_gpu_path.py` looks at. Run as a script, it prints JSON."""

import json
import re
import sys
from unittest.mock import Mock, patch

import torch
from torch._inductor.codegen import triton_utils

from inductor_addplug import library
from inductor_addplug.versions import is_before
from support import null_driver, offline
from support.gpu_code_cases import BF16, INDEX, meta, propagate

EDGES = meta(40_000, dtype=INDEX), meta(40_000, dtype=INDEX), meta(40_000)
CPP = {"cpp_wrapper": True}


def model(x, src, dst, weight, series):
    return propagate(x, src, dst, weight), series.cumsum(0)


MODEL = model, [meta(1000, 32), *EDGES, meta(2**23)]


def launchers():
    call = null_driver.load(*MODEL)
    found = {"first": call(), "second": call()}
    null_driver.load(*MODEL, options={"size_asserts": False})
    with patch.object(torch.autograd.profiler, "_is_profiler_enabled", True):
        return found | {"profiled": call()}


def stock_candidate():
    """What two calls launch, by the milliseconds of our add and of stock's."""
    found = {}
    for name, times in {"at_floor": (0.01, 0.001), "ours": (1, 2), "stock": (2, 1)}.items():

        def event(times=times, **_):
            return Mock(elapsed_time=lambda _: times["stock" in null_driver.launched[-1]])

        call = null_driver.load(torch.add, [meta(2**21 + len(name)) for _ in range(2)])
        with patch.object(torch.cuda, "Event", event):
            found[name] = [call(), call()]
    return found


def both_ends(x, edges, series):
    sums = [x.new_zeros(20_000, 256).index_add(0, edges[end] - 1, x) for end in (0, 1)]
    return *sums, series.cumsum(0)


def tuning_block():
    """AOTInductor sets these options."""
    null_driver.launched.clear()
    args = meta(100_000, 256), meta(2, 100_000, dtype=INDEX), meta(2**23)
    options = CPP | {"triton.autotune_at_compile_time": True, "addplug.force": True}
    code = offline.generate(both_ends, args, options=options)
    return {"launched": null_driver.launched.copy(), "code": code}


def cpp_wrapper():
    return offline.generate(*MODEL, dynamic=True, options=CPP)


def baked_choices():
    options = CPP | {"triton.autotune_at_compile_time": True}
    return offline.generate(lambda x: x.cumsum(0), [meta(2**23)], dynamic=True, options=options)


def radix_passes():
    """A sort by three digits of eight bits. Its scalars are a zero, and one more multiple of 16."""

    def fn(table, index, values):
        return table.index_add(0, index, values)

    args = meta(2**24), meta(2**20, dtype=INDEX), meta(2**20)
    torch.use_deterministic_algorithms(True)
    found = {"launched": null_driver.load(fn, args)()}
    options = CPP | {"triton.autotune_at_compile_time": True}
    found["cpp"] = offline.generate(fn, args, options=options)
    torch.use_deterministic_algorithms(False)
    return found


def streams():
    """For each function, the kernels on each stream. Dynamo marks the nodes as is done here."""

    def scatters(a, b, index):
        return [x.new_zeros(10_000, 128).index_add(0, index, x) for x in (a, b)]

    def scans(a, b, _):
        return [library.scan(x, 0, "sum", None, None, True, False) for x in (a, b)]

    found = {}
    for fn in (scatters, scans):
        traced = offline.trace(fn, [meta(10**6, 128), meta(10**6, 128), meta(10**6, dtype=INDEX)])
        nodes = [node for node in traced[0].graph.nodes if node.op == "call_function"]
        for number, node in enumerate(nodes):
            node.meta["custom"] = {"stream": 1 + 2 * number // len(nodes)}
        calls = offline.generate_traced(traced).split("def call(")[1]
        parts = re.split(r"with (?:torch\.cuda\.stream\()?stream\d", calls)
        found[fn.__name__] = [re.findall(r"addplug_(\w+)_\d+\.run", part) for part in parts]
    return found


def one_rank():
    rankless = offline.DeviceProperties.create(offline.GPU)._replace(index=None)
    with patch.object(triton_utils, "triton_meta_device_props", lambda _: rankless, create=True):
        return re.findall(r"index=(\w+)", offline.generate(lambda x: x.cumsum(0), [meta(2**23)]))


def tuned_configs():
    options = [{}, {"deterministic": True}]
    codes = (offline.generate(lambda x: x.cumsum(0), [meta(2**23)], options=o) for o in options)
    return [code.count("'config': ") for code in codes]


def int32_gather():
    def fn(index, rows):
        return rows.new_zeros(1_100_000, 2048).index_add_(0, index, rows)[index] + 1

    code = offline.generate(fn, [meta(3, dtype=torch.int32), meta(3, 2048, dtype=BF16)])
    return code[code.rindex("def triton_poi_fused_add_index") :].split("'''")[0]


def returned_view():
    def fn(index, x, *terms):
        stored = sum(terms, x.index_add(2, index, x))
        return stored[1:].sum(), stored[:1]

    args = [meta(2047, dtype=INDEX), *(meta(2, 7, 2047) for _ in range(6))]
    code = offline.generate(fn, args, options={"addplug.force": True})
    return {"kernels": "def triton_addplug" in code, "line": re.search(r"return \(buf.*", code)[0]}


def cpu_arange():
    def fn(x, dst):
        src = torch.arange(40_000, device="cpu") % 1000
        return torch.zeros_like(x).index_add(0, dst, torch.ops.aten.index(x, [src]))

    return offline.generate(fn, [meta(1000, 4), meta(40_000, dtype=INDEX)]).split("def call(")[1]


if __name__ == "__main__":
    null_driver.install()
    cases = [launchers, tuning_block, one_rank, tuned_configs, int32_gather, cpu_arange]
    cases += [returned_view, baked_choices, stock_candidate, radix_passes]
    cases += [] if is_before("torch", "2.12") else [streams, cpp_wrapper]
    json.dump({case.__name__: case() for case in cases}, sys.stdout)
