"""One launch and the nodes fused with it, as the text of each kernel that it may run."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._inductor.utils import IndentedBuffer, triton_type
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_leaves

from .buffers import LaunchBuffer, body_symbols
from .definitions import KernelText, define_and_call
from .kernel import InliningKernel
from .launch import Launch
from .rendering import Renderer, memory_accesses
from .sizes import Expr, fits_int32, product
from .stock_candidate import StockText
from .variants import variants_of


class KernelWriter:
    """`nodes` are the scheduler's: the launch's own, if it has a buffer, and then its consumers."""

    def __init__(
        self,
        launch: Launch,
        nodes: Sequence[Any],
        buffer: LaunchBuffer | None,
        stock: Callable[[InliningKernel], StockText] | None = None,
    ) -> None:
        self.launch, self.nodes, self.buffer, self.stock = launch, nodes, buffer, stock
        self.consumers = nodes[1:] if buffer else nodes
        self.bodies = [producer.body for producer in launch.all_producers]
        self.bodies += [node._body for node in self.consumers]
        self.kernel = InliningKernel(self.consumers, self._index_type(), launch)

    def write(self) -> Launch | None:
        """Returns the variant that runs at the sizes of this compilation, if any does."""
        kernel, variants = self.kernel, variants_of(self.launch)
        self._drop_local_buffers()
        with kernel:
            # Only pointwise kernels may overwrite an input, as the others read out of order.
            if self.buffer is None:
                for node in self.nodes:
                    node.decide_inplace_update()
            # Naming an update before any read of it makes the two one argument.
            for pointer in self.launch.all_updates:
                kernel.args.output(pointer.tensor.get_name())
            launches = {id(variant.launch): variant.launch for variant in variants}
            rendered = {key: self._render(launch) for key, launch in launches.items()}
            texts = [self._assuming(v.factors, rendered[id(v.launch)]) for v in variants]
            for node in self.nodes:
                node.mark_run()
            if self.stock:
                stock = self.stock(kernel)
                texts = [text._replace(stock=stock) for text in texts]
            gates = [variant.when for variant in variants]
            expected = define_and_call(kernel, self.nodes, texts, gates)
        return None if expected is None else variants[expected].launch

    def _bytes_loaded(self, launch: Launch) -> int:
        bodies = [producer.body for producer in tree_leaves(dict(launch.producers))]
        bodies += [node._body for node in self.consumers]
        # A body may read one place many times, and then loads it once.
        accesses = [access for body in bodies for access in set(memory_accesses(body))]
        names = [name for name, _, is_load in accesses if is_load]
        made_here = {name for node in self.nodes for name in node.get_buffer_names()}
        return sum(V.graph.get_dtype(name).itemsize for name in names if name not in made_here)

    def _index_type(self) -> torch.dtype:
        reach: list[Expr] = [size for one in self.launch.variants for size in one.sizes.values()]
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

    def _render(self, launch: Launch) -> KernelText:
        kernel, configs = self.kernel, launch.configs(self._bytes_loaded(launch))
        kernel.launch = launch
        grids = [sympy.Max(1, launch.grid(config)) for config in configs]
        if any(grid.is_number and grid >= 2**31 for grid in grids):
            raise RuntimeError(f"{launch.template} needs 2^31 programs or more; split the tensors")
        helpers = [kernel.helper(*named) for named in launch.functions.items()]
        code = IndentedBuffer()
        code.writeline(f"INDEX: tl.constexpr = {triton_type(kernel.index_type)}")
        for name, size in launch.sizes.items():
            size = V.graph.sizevars.simplify(size)
            kind = ": tl.constexpr" if size.is_number else ""
            code.writeline(f"{name}{kind} = {kernel.index_to_str(size)}")
        for name, number in launch.scalars.items():
            # Under this name, Inductor does not specialise a kernel for multiples of 16.
            parameter = kernel.args.seed_offset("load_seed_offset", number)
            code.writeline(f"{name} = tl.cast({parameter}, tl.int32)")
        for name, array in (self.buffer.arrays if self.buffer else {}).items():
            V.graph.removed_buffers.discard(array.get_name())  # It is written, read or not.
            code.writeline(f"{name} = {kernel.args.output(array.get_name())}")
        results = self.buffer.results if self.buffer else []
        text = Renderer(kernel, launch, results, self.consumers).render(configs[0])
        for alias, name in kernel.args.aliases():
            code.writeline(f"{alias} = {name}")
        code.splice(text)
        return KernelText(
            launch,
            helpers,
            code.getvalue(),
            configs,
            # In terms of the kernel's own parameters, so that only the chosen one is worked out.
            [kernel.rename_indexing(grid) for grid in grids],
            follows_indices=any(traced.indirect_vars for traced in self.bodies),
        )

    def _assuming(self, factors: Mapping[sympy.Symbol, int], text: KernelText) -> KernelText:
        names = {self.kernel.index_to_str(symbol): factor for symbol, factor in factors.items()}
        lines = (f"{name} = {name} // {factor} * {factor}\n" for name, factor in names.items())
        return text._replace(body="".join(lines) + text.body)
