"""A template's body as Triton source, with its producers and consumers inlined.

Besides the launch's sizes, scalars, functions, arrays and options, a template may use:

    {{ name(i="i_ok", j=None) }}          a producer's value at tensors `i` and `j`, each with its
                                          mask; or, for an update, the address there
    {{ consume(["y"], i="i_ok") }}        hands one value for each result to the consumers
    {{ together([a, b], ["i", "i_ok"]) }} several producers' values, whose loads overlap, in a loop
                                          that changes only the names given
    {{ before_loop() }}                   what the next `together` need compute only once
    {{ load_ahead() }}                    the first loads of a `together(..., ahead=True)`, for the
                                          next round; it also stands after `before_loop`
    updates["name"]                       an update, where the template works out its name
    config                                the first one, for constants that all configs share
    INDEX                                 the integer type of coordinates
"""

import functools
import re
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import jinja2
import torch
from torch._inductor import dependencies
from torch._inductor.loop_body import LoopBody, MemoryUsageType
from torch._inductor.utils import IndentedBuffer, triton_type, upcast_compute_type
from torch._inductor.virtualized import OpsWrapper, V, ops
from torch.utils._pytree import tree_leaves, tree_map

from ..hardware.tiles import Config
from .kernel import InliningKernel, conjunction
from .launch import Launch, Pointer, Producer, Space
from .overlap import overlap_loads, split_first_loads, split_invariants
from .sizes import product, regroup

_ROOT = Path(__file__).parents[1] / "templates"
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(
        [_ROOT / name for name in ("", "add", "scan", "scatter", "sort")]
    ),
    undefined=jinja2.StrictUndefined,
    extensions=["jinja2.ext.do"],
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["triton_type"] = triton_type

# A call in the middle of a line leaves this mark; its statements then go above that line.
_MARK = re.compile("\0(\\d+)\0")


def body_in_space(node: Any, space: Space) -> LoopBody:
    """A pointwise scheduler node's body, as a function of the space's coordinates."""
    (index,), ranges = dependencies.index_vars_no_squeeze(space.extents, prefix="t")
    own_index = regroup(space.position(*index), node.get_ranges()[0])
    return LoopBody(node._body, [own_index, []], ranges, index, [])


def memory_accesses(body: LoopBody) -> Iterator[tuple[str, Any, bool]]:
    """The buffer, the index and whether it is a load, for each load and store."""
    for kind in (MemoryUsageType.LOAD, MemoryUsageType.STORE):
        for entry in body.memory_usage[kind]:
            index = body.indexing_exprs[entry.index_name]
            yield entry.buffer_name, index, kind is MemoryUsageType.LOAD


class Renderer:
    def __init__(
        self,
        kernel: InliningKernel,
        launch: Launch,
        results: Sequence[Any],
        consumers: Sequence[Any],
    ) -> None:
        self.kernel, self.launch, self.results = kernel, launch, results
        space = launch.space
        self.consumers = [(node, body_in_space(node, space)) for node in consumers if space]
        self.snippets: list[str] = []
        self.stores = IndentedBuffer()
        self.preheader = 0  # the snippet that stands before the loop
        self.ahead = 0  # the one that loads for the next round

    def render(self, config: Config) -> str:
        calls: dict[str, Any] = {"consume": self.consume, "together": self.together}
        calls["before_loop"] = self.before_loop
        calls["load_ahead"] = lambda: f"\0{self.ahead}\0"
        calls |= tree_map(
            lambda one: functools.partial(self.produce, one), dict(self.launch.producers)
        )
        pointers = self.launch.updates.items()
        updates = {name: functools.partial(self.locate, pointer) for name, pointer in pointers}
        calls |= {**updates, "updates": updates}
        template = _TEMPLATES.get_template(f"{self.launch.template}.py.jinja")
        code = []
        for line in template.render(config=config, **calls, **self.launch.options).splitlines():
            margin = line[: len(line) - len(line.lstrip(" "))]
            for number in _MARK.findall(line):
                code += [margin + text for text in self.snippets[int(number)].splitlines()]
            code.append(_MARK.sub("", line).rstrip())
        return "\n".join(filter(None, code))

    def produce(self, producer: Producer, /, **coordinates: str | None) -> str:
        with self.kernel.snippet() as lines:
            values = tree_leaves(producer.body(self._enter(coordinates, producer.extents)))
        texts = [
            f"{OpsWrapper._unwrap(value)}.to({triton_type(upcast_compute_type(dtype))})"
            for value, dtype in zip(values, producer.dtypes, strict=True)
        ]
        if len(coordinates) == 1:  # It may serve as an address, even where it is one value.
            texts = [f"tl.broadcast_to({text}, {next(iter(coordinates))}.shape)" for text in texts]
        return self._mark(lines) + ", ".join(texts)

    def before_loop(self) -> str:
        self.ahead, self.preheader = len(self.snippets), len(self.snippets) + 1
        self.snippets.append("")
        return self._mark(IndentedBuffer())

    def together(self, values: Sequence[str], changing: Sequence[str], ahead: bool = False) -> str:
        texts = (self.snippets[int(number)] for value in values for number in _MARK.findall(value))
        self.snippets[self.preheader], repeated = split_invariants("".join(texts), changing)
        if ahead:
            self.snippets[self.ahead], repeated = split_first_loads(repeated)
        lines = IndentedBuffer()
        lines.writelines(overlap_loads(repeated))
        return self._mark(lines) + "".join(f"{_MARK.sub('', value)}, " for value in values)

    def locate(self, pointer: Pointer, /, **coordinates: str | None) -> str:
        base = self.kernel.args.output(pointer.tensor.get_name())
        if pointer.offset is None:
            return base
        with self.kernel.snippet() as lines:
            address = self.kernel.address(base, pointer.offset(*self._enter(coordinates)))
        return f"{self._mark(lines)}({address})"

    def consume(
        self, values: Sequence[str] = (), /, *, more: bool = False, **coordinates: str | None
    ) -> str:
        """With `more`, the stores wait for the next call, so that no load is stuck behind one."""
        kernel, space = self.kernel, self.launch.space
        assert space is not None
        masks = [mask for mask in coordinates.values() if mask]
        with kernel.snippet(self.stores) as lines:
            tile = self._enter(coordinates, () if space.resolve else space.extents)
            # A copy, since the template may reuse its names before the stores come.
            mask = conjunction(masks)
            kernel.store_tile = tile, mask and kernel.variable(mask, torch.bool)
            index = list(space.resolve(*tile)) if space.resolve else tile
            for result, value in zip(self.results, values, strict=True):
                dtype = upcast_compute_type(result.get_dtype())
                (position,) = regroup(space.position(*index), [product(result.get_size())])
                variable = kernel.variable(f"{value}.to({triton_type(dtype)})", dtype, masks)
                ops.store(result.get_name(), self._simplify(position, index), variable)
            for node, body in self.consumers:
                with kernel.set_current_node(node):
                    body(index, [])
        if not more:
            lines.splice(self.stores)
            self.stores.clear()
        return self._mark(lines)

    def _simplify(self, position: Any, index: Sequence[Any]) -> Any:
        assert self.launch.space is not None
        ranges = dict(zip(index, self.launch.space.extents, strict=True))
        return V.graph.sizevars.simplify_with_ranges(position, ranges)

    def _enter(self, coordinates: dict[str, str | None], extents: Sequence[Any] = ()) -> list[Any]:
        described = zip_longest(coordinates, coordinates.values(), extents)
        return [self.kernel.coordinate(*description) for description in described]

    def _mark(self, lines: IndentedBuffer) -> str:
        self.snippets.append(lines.getvalue())
        return f"\0{len(self.snippets) - 1}\0"
