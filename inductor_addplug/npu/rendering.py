"""From a template, its loops and its blocks to a kernel's source and arguments.

Sizes and strides are arguments, so that one source serves many calls. Only a stride of 0, or of 1
along a tile, is written into it.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import torch

from .accesses import Access, Block, IndirectAccess
from .expressions import held_type, triton_type
from .loop_nest import Loop, LoopNest, is_transposed
from .spec import ROW_BYTES

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parents[1] / "templates" / "npu"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


@dataclass(frozen=True)
class KernelCall:
    name: str
    source: str
    programs: int
    tensors: Sequence[str]
    numbers: Sequence[int]


class _Writer:
    """What a template may call. The names of its parameters are collected as they are used."""

    def __init__(self, nest: LoopNest, checks: list[IndirectAccess], is_wide: bool) -> None:
        self.nest, self.checks, self.is_wide = nest, checks, is_wide
        self.tensors: dict[str, None] = {}
        self.numbers: dict[str, int] = {}
        self.tile = "(ROWS, COLUMNS)" if nest.rows else "(COLUMNS,)"

    def tensor(self, name: str) -> str:
        self.tensors[name] = None
        return name

    def number(self, name: str, number: int) -> str:
        """Two accesses may be known by one name, as when a value is stored twice."""
        while self.numbers.setdefault(name, number) != number:
            name += "_"
        return name

    def position(self, prefix: str, loops: Sequence[Loop], flat: str) -> str:
        """Splits a flat position among these loops."""
        lines = []
        for number, loop in reversed(list(enumerate(loops))):
            extent = number and self.number(f"{prefix}{number}_count", loop.extent)
            lines.append(
                f"{prefix}{number} = {flat} % {extent}" if number else f"{prefix}0 = {flat}"
            )
            flat = f"{flat} // {extent}"
        return "\n".join(lines)

    def offset(self, name: str, access: Access) -> str:
        """The part of an address that is the same for a whole tile."""
        terms = [self.number(f"{name}_start", access.start)] if access.start else []
        for prefix, loops in (("at", self.nest.outer), ("walk", self.nest.walked)):
            for number, loop in enumerate(loops):
                if stride := access.stride(loop.axis):
                    step = self.number(f"{name}_by_{prefix}{number}", stride)
                    terms.append(f"{prefix}{number} * {step}")
        for number, lookup in enumerate(access.indirect):
            terms.append(
                f"{name}_pick{number} * {self.number(f'{name}_by_pick{number}', lookup.stride)}"
            )
        return " + ".join(terms)

    def _address(self, name: str, access: Access, tile_axes: Sequence[str], more: str = "") -> str:
        """`tile_axes` are the tile's coordinates that the access follows, the fastest last."""
        terms = [access.tensor and self.tensor(access.tensor)]
        if offset := " + ".join(filter(None, [self.offset(name, access), more])):
            terms.append(f"({offset})")
        for tile_axis, widened in zip(tile_axes, _widened(tile_axes), strict=True):
            loop = self.nest.rows if tile_axis == "row" else self.nest.columns
            stride = access.stride(loop.axis) if loop and loop.extent > 1 else 1
            is_packed = stride == 1 and tile_axis == tile_axes[-1]
            by = f"{name}_by_{'row' if tile_axis == 'row' else 'column'}"
            terms.append(widened if is_packed else f"{widened} * {self.number(by, stride)}")
        return " + ".join(filter(None, terms)) or "0"

    def lane_address(self, name: str, access: Access) -> str:
        return self._address(name, access, ["row"])

    def _pick(self, name: str, access: Access) -> list[str]:
        """A device assertion emits nothing on Ascend, so a bad index is flagged and replaced."""
        lines = []
        for number, lookup in enumerate(access.indirect):
            pick = f"{name}_pick{number}"
            size = self.number(f"{pick}_count", lookup.size)
            self.checks.append(lookup)
            code = self.number(f"{pick}_code", len(self.checks))
            lines.append(
                f"{pick} = tl.load({self._address(pick, lookup.indices, ())}).to(tl.int64)"
            )
            if lookup.indexed_dim.wraps:
                lines.append(f"{pick} = tl.where({pick} < 0, {pick} + {size}, {pick})")
            lines += [
                f"{pick}_bad = ({pick} < 0) | ({pick} >= {size})",
                f"if {pick}_bad:",
                f"    tl.store({self.tensor('flag')}, {code})",
                f"{pick} = tl.where({pick}_bad, 0, {pick})",
            ]
        return lines

    def load(self, name: str, access: Access, more: str = "") -> str:
        loops = {"row": self.nest.rows, "column": self.nest.columns}
        tile_axes = [
            tile_axis
            for tile_axis, loop in loops.items()
            if loop and loop.extent > 1 and access.stride(loop.axis)
        ]
        if access.tensor is None:
            position = self._address(name, access, tile_axes)
            text = f"({position} + tl.zeros((), INDEX)).to({triton_type(access.dtype)})"
        elif access.repeats_along == self.nest.columns.axis:
            text = self._repeated(name, access, tile_axes[:-1])
        elif len(tile_axes) == 2 and is_transposed(access, self.nest.rows, self.nest.columns):
            text = f"tl.trans({self._read(name, access, tile_axes[::-1], more)})"
        else:
            text = self._read(name, access, tile_axes, more)
        if self.nest.rows and len(tile_axes) == 1:
            text += "[:, None]" if tile_axes == ["row"] else "[None, :]"
        return "\n".join([*self._pick(name, access), f"{name} = {text}"])

    def _read(self, name: str, access: Access, tile_axes: Sequence[str], more: str = "") -> str:
        address, mask = self._address(name, access, tile_axes, more), _mask(tile_axes)
        text = f"tl.load({address}, {mask})" if mask else f"tl.load({address})"
        if access.dtype == torch.bool:
            return f"({text} != 0)"
        return text if held_type(access.dtype) == access.dtype else f"{text}.to(tl.float32)"

    def _repeated(self, name: str, access: Access, rows: Sequence[str]) -> str:
        """By broadcasting: `column % block` in an address would be read one element at a time."""
        block, lead = ROW_BYTES // access.dtype.itemsize, "ROWS, " * len(rows)
        text = self._read(name, access, [*rows, f"tl.arange(0, {block})"])
        text = f"tl.expand_dims({text}, {len(rows)})"
        text = f"tl.broadcast_to({text}, ({lead}COLUMNS // {block}, {block}))"
        return f"tl.reshape({text}, ({lead}COLUMNS,))"

    def compute(self, block: Block) -> str:
        return "\n".join([*(self.load(*named) for named in block.loads), *block.lines])

    def _write(self, function: str, value: str, access: Access) -> str:
        tile_axes = ["row", "column"] if self.nest.rows else ["column"]
        tile = f"tl.broadcast_to({value}, {self.tile})"
        if is_transposed(access, self.nest.rows, self.nest.columns):
            tile_axes, tile = tile_axes[::-1], f"tl.trans({tile})"
        address = self._address(str(access.tensor), access, tile_axes)
        stored = triton_type(torch.int8 if access.dtype == torch.bool else access.dtype)
        return f"{function}({address}, {tile}.to({stored}), {_mask(tile_axes)})"

    def store(self, block: Block) -> str:
        return "\n".join(self._write("tl.store", *named) for named in block.stores)

    def add_atomically(self, value: str, access: Access) -> str:
        """Under a scalar `if`: a mask that depends on data would still touch the row."""
        name = str(access.tensor)
        bad = " | ".join(f"{name}_pick{number}_bad" for number in range(len(access.indirect)))
        atomic = self._write("tl.atomic_add", value, access)
        return "\n".join([*self._pick(name, access), f"if ({bad}) == 0:", f"    {atomic}"])


def _widened(tile_axes: Sequence[str]) -> Sequence[str]:
    return (
        [f"{tile_axes[0]}[:, None]", f"{tile_axes[1]}[None, :]"]
        if len(tile_axes) == 2
        else tile_axes
    )


def _mask(tile_axes: Sequence[str]) -> str:
    """Only `coordinate < bound`: the chip would read past any other mask."""
    masks = _widened([f"{tile_axis}_ok" for tile_axis in tile_axes])
    pairs = zip(tile_axes, masks, strict=True)
    return " & ".join(mask for tile_axis, mask in pairs if tile_axis in ("row", "column"))


def render(
    template: str,
    nest: LoopNest,
    cores: int,
    checks: list[IndirectAccess],
    is_wide: bool,
    items: int | None = None,
    **context: Any,
) -> KernelCall:
    """`checks` gains the indices that the kernel checks; its flag is a position there, from 1."""
    writer, items = _Writer(nest, checks, is_wide), items or nest.items
    context |= {"kernel": writer, "nest": nest, "items": items, "triton_type": triton_type}
    context["steps"] = math.prod(loop.extent for loop in nest.walked)
    body = _TEMPLATES.get_template(f"{template}.py.jinja").render(context)
    name = f"addplug_{template}"
    source = _TEMPLATES.get_template("_module.jinja").render(
        context, name=name, body=re.sub(r"\n( *\n)+(?= )", "\n", body)
    )
    numbers = tuple(writer.numbers.values())
    return KernelCall(name, source + "\n", min(items, cores), tuple(writer.tensors), numbers)
