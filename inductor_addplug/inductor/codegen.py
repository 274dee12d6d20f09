"""One launch and the nodes fused with it, as a kernel definition and a call in the wrapper."""

import re
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codegen import triton_utils
from torch._inductor.codegen.common import ArgName, ConstexprArg
from torch._inductor.codegen.cpp_utils import cexpr
from torch._inductor.codegen.triton_utils import config_of, equal_1_arg_indices, signature_to_meta
from torch._inductor.codegen.wrapper import pexpr
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.utils import IndentedBuffer, get_kernel_metadata, triton_type
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import Mod

from ..hardware.tiles import Config
from ..workarounds.tuning_block import keep_out_of_tuning_block
from .buffers import LaunchBuffer, body_symbols
from .kernel import InliningKernel
from .launch import Launch
from .rendering import Renderer, memory_accesses
from .sizes import Expr, fits_int32, guard_or_false, product, size_hint
from .tuning import Tuner


class KernelWriter:
    """`nodes` are the scheduler's: the launch's own, if it has a buffer, and then its consumers."""

    def __init__(self, launch: Launch, nodes: Sequence[Any], buffer: LaunchBuffer | None) -> None:
        self.launch, self.nodes, self.buffer = launch, nodes, buffer
        self.consumers = nodes[1:] if buffer else nodes
        self.device = nodes[0].get_device()
        self.bodies = [producer.body for producer in launch.all_producers]
        self.bodies += [node._body for node in self.consumers]
        self.configs = launch.configs(self._bytes_loaded())
        self.grids = [sympy.Max(1, launch.grid(config)) for config in self.configs]
        if any(grid.is_number and grid >= 2**31 for grid in self.grids):
            raise RuntimeError(f"{launch.template} needs 2^31 programs or more; split the tensors")
        self.kernel = InliningKernel(self.consumers, self._index_type(), launch)

    def write(self) -> None:
        kernel = self.kernel
        self._drop_local_buffers()
        with kernel:
            # Only pointwise kernels may overwrite an input, as the others read out of order.
            if self.buffer is None:
                for node in self.nodes:
                    node.decide_inplace_update()
            helpers = [kernel.helper(*named) for named in self.launch.functions.items()]
            body = self._body()
            for node in self.nodes:
                node.mark_run()
            self._define_and_call(helpers, body)

    def _bytes_loaded(self) -> int:
        # A body may read one place many times, and then loads it once.
        accesses = [access for body in self.bodies for access in set(memory_accesses(body))]
        names = [name for name, _, is_load in accesses if is_load]
        made_here = {name for node in self.nodes for name in node.get_buffer_names()}
        return sum(V.graph.get_dtype(name).itemsize for name in names if name not in made_here)

    def _index_type(self) -> torch.dtype:
        reach: list[Expr] = [*self.launch.sizes.values()]
        for node in self.nodes:
            for dep in node.read_writes.reads_and_writes():
                name = node.scheduler.mutation_real_name.get(dep.name, dep.name)
                buffer = V.graph.try_get_buffer(name)
                if buffer is not None and buffer.has_tensor_output():
                    reach.append(buffer.get_layout().storage_size())
        reach += [producer.points for producer in self.launch.all_producers]
        reach += [product(node._body.var_ranges.values()) for node in self.consumers]
        for body in self.bodies:
            reach += [abs(symbol) for symbol in body_symbols(body) if symbol.is_integer]
        return torch.int32 if fits_int32(reach) else torch.int64

    def _drop_local_buffers(self) -> None:
        """What only this kernel reads is neither allocated nor stored."""
        operations = {name for node in self.nodes for name in node.get_operation_names()}
        names = [name for node in self.consumers for name in node.get_buffer_names()]
        names += [result.get_name() for result in self.buffer.results] if self.buffer else []
        for name in names:
            if V.graph.scheduler.can_buffer_be_removed_through_fusion(name, operations):
                V.graph.removed_buffers.add(name)

    def _body(self) -> IndentedBuffer:
        kernel, launch = self.kernel, self.launch
        arrays = self.buffer.arrays if self.buffer else {}
        for pointer in launch.updates.values():  # Doing so before any read makes it one argument.
            kernel.args.output(pointer.tensor.get_name())
        code = IndentedBuffer()
        code.writeline(f"INDEX: tl.constexpr = {triton_type(kernel.index_type)}")
        for symbol, factor in _guard_alignment(launch.aligned).items():
            name = kernel.index_to_str(symbol)
            code.writeline(f"{name} = {name} // {factor} * {factor}  # A guard checks it.")
        for name, size in launch.sizes.items():
            size = V.graph.sizevars.simplify(size)
            kind = ": tl.constexpr" if size.is_number else ""
            code.writeline(f"{name}{kind} = {kernel.index_to_str(size)}")
        for name, array in arrays.items():
            V.graph.removed_buffers.discard(
                array.get_name()
            )  # The template writes it, read or not.
            code.writeline(f"{name} = {kernel.args.output(array.get_name())}")
        results = self.buffer.results if self.buffer else []
        text = Renderer(kernel, launch, results, self.consumers).render(self.configs[0])
        for alias, name in kernel.args.aliases():
            code.writeline(f"{alias} = {name}")
        code.splice(text)
        return code

    def _define_and_call(self, helpers: list[str], body: IndentedBuffer) -> None:
        wrapper = V.graph.wrapper_code
        # In terms of the kernel's own parameters, so that only the chosen one is ever worked out.
        self.grids = [self.kernel.rename_indexing(grid) for grid in self.grids]
        parameters, arguments, signature, types = self.kernel.args.python_argdefs()
        constants = [name for name in self.configs[0] if name != "num_warps"]
        parameters += [ArgName(name, is_constexpr=True) for name in constants]
        signature += [ConstexprArg(name) for name in constants]
        # Newer releases leave out the card's index where one rank compiles for all.
        describe = getattr(triton_utils, "triton_meta_device_props", DeviceProperties.create)
        triton_meta = {
            **self.kernel.triton_meta_common(),
            "signature": signature_to_meta(
                signature, size_dtype=self.kernel.index_dtype, argdefs=parameters, is_template=True
            ),
            "device": describe(self.device),
            "constants": {signature[i].name: 1 for i in equal_1_arg_indices(signature)},
            "configs": [config_of(signature)],
            "reset_to_zero": self._arguments(self._updated(starts_zeroed=True)),
            "launch_pdl": False,  # Our kernels do not wait for the one before.
        }
        inductor_meta = self._inductor_meta()
        inductor_meta["declared_constexpr_names"] = constants
        inductor_meta["asserts_need_real_inputs"] = self._needs_real_inputs(body)

        def source(name: str) -> str:
            code = IndentedBuffer()
            code.splice(self.kernel.gen_common_triton_imports())
            code.writeline(f"from {Tuner.__module__} import Tuner")
            if self.device.type == "cuda":
                code.writeline("triton_helpers.set_driver_to_gpu()")
            for helper in helpers:
                code.splice(f"\n{helper}")
            code.splice(f"""
                @triton_heuristics.cached_autotune(
                    None,
                    list(map(triton_heuristics.config_from_dict, {_complete(self.configs)!r})),
                    heuristic_type=triton_heuristics.HeuristicType.TEMPLATE,
                    caching_autotuner_cls=Tuner,
                    filename=__file__,
                    triton_meta={triton_meta!r},
                    inductor_meta={inductor_meta | {"kernel_name": name}!r},
                )
                @triton.jit
                def {name}({", ".join(parameter.full_name() for parameter in parameters)}):
            """)
            with code.indent():
                code.splice(body)
            return code.getvalue()

        anonymous = source("kernel")
        if anonymous not in wrapper.src_to_kernel:
            name = f"triton_addplug_{self.launch.template}_{wrapper.next_kernel_suffix()}"
            wrapper.src_to_kernel[anonymous] = name
            text = f"\n{source(name).strip()}\n"
            if AsyncCompile.use_process_pool():  # It compiles while the next kernels are written.
                AsyncCompile().triton(name, text)
            text = text.replace("\\", "\\\\").replace("'''", "\\'\\'\\'")
            wrapper.define_kernel(
                name,
                f"async_compile.triton({name!r}, '''{text}''', device_str={self.device.type!r})",
                "\n".join(get_kernel_metadata(self.nodes, wrapper)),
            )
            if inductor_meta["asserts_need_real_inputs"]:
                keep_out_of_tuning_block(name, Tuner.save_first_config)
        wrapper.write_triton_header_once()
        wrapper.generate_kernel_call(
            wrapper.src_to_kernel[anonymous],
            arguments,
            triton=True,
            arg_types=types,
            triton_meta=triton_meta,
            inductor_meta=inductor_meta,
        )

    def _needs_real_inputs(self, body: IndentedBuffer) -> bool:
        """Whether AOTInductor must not run the kernel on made-up tensors while it compiles.

        Such tensors may fail a check or hold stray addresses. The steps of a sort trust one
        another without a check; like any kernel with one config, they have nothing to tune.
        """
        follows_indices = any(traced.indirect_vars for traced in self.bodies)
        return len(self.configs) == 1 or follows_indices or "device_assert" in body.getvalue()

    def _inductor_meta(self) -> dict[str, Any]:
        printers = {"python": _in_python, "python_slow": _in_python, "cpp": cexpr}
        return {
            **self.kernel.inductor_meta_common(),
            "assert_indirect_indexing": True,  # A bad index is an error, whatever else is set.
            "most_registers": self.launch.most_registers,
            "grid_type": "PrecomputedGrid",
            "precomputed_grids": [
                {
                    "config": config,
                    **{language: [show(grid), "1", "1"] for language, show in printers.items()},
                }
                for config, grid in zip(self.configs, self.grids, strict=True)
            ],
            # Tuning runs the kernel many times, on copies of these.
            "mutated_arg_names": self._arguments(
                [*self._updated(starts_zeroed=False), *self.kernel.mutations]
            ),
            "optimize_mem": V.graph.is_inference or V.graph.is_backward,
        }

    def _updated(self, starts_zeroed: bool) -> list[str]:
        pointers = self.launch.updates.values()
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


def _complete(configs: list[Config]) -> list[Config]:
    """Turns pipelining off for the kernel. A template's loop asks for it where it pays."""
    return [config | {"num_stages": 1} for config in configs]


def _guard_alignment(sizes: Sequence[Expr]) -> dict[sympy.Symbol, int]:
    """Symbols that are multiples of a vector now, guarded to stay so."""
    factors = {}
    symbols = {s for size in sizes for s in V.graph.sizevars.simplify(size).free_symbols}
    for symbol in sorted(symbols, key=str):
        for factor in (8, 4):
            if size_hint(symbol) % factor == 0 and guard_or_false(sympy.Eq(Mod(symbol, factor), 0)):
                factors[symbol] = factor
                break
    return factors
