"""The kernels of one launch, as definitions and calls in Inductor's wrapper."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codegen import triton_utils
from torch._inductor.codegen.common import ArgName, ConstexprArg
from torch._inductor.codegen.cpp_utils import cexpr
from torch._inductor.codegen.triton_utils import config_of, equal_1_arg_indices, signature_to_meta
from torch._inductor.codegen.wrapper import pexpr
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.utils import IndentedBuffer, get_kernel_metadata
from torch._inductor.virtualized import V

from ..hardware.tiles import Config
from ..workarounds.tuning_block import keep_out_of_tuning_block
from .gates import OPEN, Gate, is_open_now, spelt
from .kernel import InliningKernel
from .launch import Launch
from .sizes import Expr
from .stock_candidate import StockText
from .tuning import Choices, StockCandidate, Tuner
from .variants import is_baked


class KernelText(NamedTuple):
    launch: Launch
    helpers: Sequence[str]
    body: str
    configs: Sequence[Config]
    grids: Sequence[Expr]  # one for each config
    follows_indices: bool = False
    stock: StockText | None = None


# It stands in the wrapper for a launch that only other sizes need, and is never compiled.
_IDLE = KernelText(
    Launch("idle", lambda _: [], lambda _: 0, {}), (), "pass", [{"num_warps": 1}], [1]
)


def define_and_call(
    kernel: InliningKernel, nodes: Sequence[Any], texts: Sequence[KernelText], gates: Sequence[Gate]
) -> int | None:
    """A call runs the first text whose gate is open. Returns the number of the one that is now."""
    if not gates:  # Sizes that were fixed after planning have shut them all.
        return None
    if gates[0] is OPEN:
        _Definition(kernel, nodes, texts[0]).call()
        return 0
    expected = next((number for number, gate in enumerate(gates) if is_open_now(gate)), None)
    sizes = sorted({size for gate in gates for size in gate.free_symbols}, key=str)
    names = {size: kernel.rename_indexing(size) for size in sizes}
    gates = [gate.xreplace(names) for gate in gates]
    if is_baked():  # All are launched, and all but one with an empty grid.
        for number, text in enumerate(texts):
            # Only the sizes of this compilation could be timed.
            count = None if number == expected else 1
            text = text._replace(configs=text.configs[:count], grids=text.grids[:count])
            _Definition(kernel, nodes, text, gates[number] & ~sympy.Or(*gates[:number])).call()
        return expected
    sources = {}
    for number, text in enumerate(texts):
        if number != expected:
            name = f"triton_addplug_{text.launch.template}_later"
            sources[number] = name, _Definition(kernel, nodes, text).source(name)
    host = _Definition(kernel, nodes, _IDLE if expected is None else texts[expected])
    branches = "".join(f"{n} if {spelt(gate, _in_python)} else " for n, gate in enumerate(gates))
    choices = Choices(host.function_of_call(f"{branches}-1"), expected, sources)
    host.inductor_meta["choices"] = tuple(choices)
    host.call()
    return expected


class _Definition:
    def __init__(
        self, kernel: InliningKernel, nodes: Sequence[Any], text: KernelText, when: Gate = OPEN
    ) -> None:
        self.when = when
        self.kernel, self.nodes, self.text, self.device = kernel, nodes, text, nodes[0].get_device()
        self.parameters, self.arguments, signature, self.types = kernel.args.python_argdefs()
        constants = [name for name in text.configs[0] if name != "num_warps"]
        self.parameters += [ArgName(name, is_constexpr=True) for name in constants]
        signature += [ConstexprArg(name) for name in constants]
        # Newer releases leave out the card's index where one rank compiles for all.
        describe = getattr(triton_utils, "triton_meta_device_props", DeviceProperties.create)
        self.triton_meta = {
            **kernel.triton_meta_common(),
            "signature": signature_to_meta(
                signature, size_dtype=kernel.index_dtype, argdefs=self.parameters, is_template=True
            ),
            "device": describe(self.device),
            "constants": {signature[i].name: 1 for i in equal_1_arg_indices(signature)},
            "configs": [config_of(signature)],
            "reset_to_zero": self._arguments(self._updated(starts_zeroed=True)),
            "launch_pdl": False,  # Our kernels do not wait for the one before.
        }
        self.inductor_meta = self._inductor_meta() | {"declared_constexpr_names": constants}
        if stock := text.stock:
            extents = list(map(_in_python, stock.extents))
            candidate = StockCandidate(
                stock.source,
                self.function_of_call(f"[{', '.join([*stock.parameters, *extents])}]"),
                self.function_of_call(f"{stock.element_bytes} * ({') * ('.join(extents)})"),
            )
            self.inductor_meta["stock"] = tuple(candidate)

    def function_of_call(self, expression: str) -> str:
        names = (one.name for one in self.parameters if not one.is_constexpr)
        return f"lambda {', '.join(names)}: {expression}"

    def source(self, name: str) -> str:
        code = IndentedBuffer()
        code.splice(self.kernel.gen_common_triton_imports())
        code.writeline(f"from {Tuner.__module__} import Tuner")
        if self.device.type == "cuda":
            code.writeline("triton_helpers.set_driver_to_gpu()")
        for helper in self.text.helpers:
            code.splice(f"\n{helper}")
        code.splice(f"""
            @triton_heuristics.cached_autotune(
                None,
                list(map(triton_heuristics.config_from_dict, {_complete(self.text.configs)!r})),
                heuristic_type=triton_heuristics.HeuristicType.TEMPLATE,
                caching_autotuner_cls=Tuner,
                filename=__file__,
                triton_meta={self.triton_meta!r},
                inductor_meta={self.inductor_meta | {"kernel_name": name}!r},
            )
            @triton.jit
            def {name}({", ".join(parameter.full_name() for parameter in self.parameters)}):
        """)
        with code.indent():
            code.splice(self.text.body)
        return str(code.getvalue())

    def call(self) -> None:
        wrapper, anonymous = V.graph.wrapper_code, self.source("kernel")
        if anonymous not in wrapper.src_to_kernel:
            name = f"triton_addplug_{self.text.launch.template}_{wrapper.next_kernel_suffix()}"
            wrapper.src_to_kernel[anonymous] = name
            self._define(name)
        wrapper.write_triton_header_once()
        wrapper.generate_kernel_call(
            wrapper.src_to_kernel[anonymous],
            self.arguments,
            triton=True,
            arg_types=self.types,
            triton_meta=self.triton_meta,
            inductor_meta=self.inductor_meta,
        )

    def _define(self, name: str) -> None:
        text = f"\n{self.source(name).strip()}\n"
        if AsyncCompile.use_process_pool():  # It compiles while the next kernels are written.
            AsyncCompile().triton(name, text)
        text, wrapper = text.replace("\\", "\\\\").replace("'''", "\\'\\'\\'"), V.graph.wrapper_code
        wrapper.define_kernel(
            name,
            f"async_compile.triton({name!r}, '''{text}''', device_str={self.device.type!r})",
            "\n".join(get_kernel_metadata(self.nodes, wrapper)),
        )
        if self._needs_real_inputs():
            keep_out_of_tuning_block(name, Tuner.save_first_config)

    def _needs_real_inputs(self) -> bool:
        """Whether AOTInductor must not run the kernel on made-up tensors while it compiles.

        Such tensors may fail a check or hold stray addresses. The steps of a sort trust one
        another without a check; like any kernel with one config, they have nothing to tune.
        """
        text = self.text
        return len(text.configs) == 1 or text.follows_indices or "device_assert" in text.body

    def _inductor_meta(self) -> dict[str, Any]:
        printers = {"python": _in_python, "python_slow": _in_python, "cpp": cexpr}
        return {
            **self.kernel.inductor_meta_common(),
            "assert_indirect_indexing": True,  # A bad index is an error, whatever else is set.
            "asserts_need_real_inputs": self._needs_real_inputs(),
            "most_registers": self.text.launch.most_registers,
            "grid_type": "PrecomputedGrid",
            "precomputed_grids": [
                {
                    "config": config,
                    **{
                        language: [self._gated(grid, show), "1", "1"]
                        for language, show in printers.items()
                    },
                }
                for config, grid in zip(self.text.configs, self.text.grids, strict=True)
            ],
            # Tuning runs the kernel many times, on copies of these.
            "mutated_arg_names": self._arguments(
                [*self._updated(starts_zeroed=False), *self.kernel.mutations]
            ),
            "optimize_mem": V.graph.is_inference or V.graph.is_backward,
        }

    def _gated(self, grid: Expr, show: Callable[[Expr], str]) -> str:
        return show(grid) if self.when is OPEN else f"{spelt(self.when, show)} * ({show(grid)})"

    def _updated(self, starts_zeroed: bool) -> list[str]:
        pointers = self.text.launch.updates.values()
        return [p.tensor.get_name() for p in pointers if p.starts_zeroed == starts_zeroed]

    def _arguments(self, names: Sequence[str]) -> list[str]:
        """The parameters through which the kernel writes these buffers."""
        args, real_names = self.kernel.args, V.graph.scheduler.mutation_real_name
        written = {real_names.get(name, name) for name in names} - set(V.graph.removed_buffers)
        written &= {*args.output_buffers, *args.inplace_buffers}
        return sorted({args.output(name) for name in written})


def _in_python(grid: Expr) -> str:
    """A size scaled by a float prints with modules that a launcher's scope may lack."""
    return re.sub(r"\b(math|torch)\.", r"__import__('\1').", pexpr(grid))


def _complete(configs: Sequence[Config]) -> list[Config]:
    """Turns pipelining off for the kernel. A template's loop asks for it where it pays."""
    return [config | {"num_stages": 1} for config in configs]
