"""A site's tensors, read by entry, row and column."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V, ops

from ..hardware.targets import Gpu
from ..inductor.buffers import pointwise, reader, stored
from ..inductor.launch import Producer, Space, dense_layout
from ..inductor.retarget import Lowered
from ..inductor.sizes import Expr, MixedRadixIndex, assert_equal, product, ravel, unravel
from ..sites.scatter import ScatterSite
from .problem import problem_of
from .reduction import Reduction

Load = Callable[..., Any]  # from coordinates to a value
Finish = Callable[[Expr, Expr, Any], Any]  # from a row, a column and the base there to the result
Place = dict[int, Expr]


class Tensors(NamedTuple):
    """A site's operands in Inductor's IR."""

    base: Any
    indices: list[Any]
    source: Any

    @classmethod
    def of(cls, site: ScatterSite, lowered: Lowered) -> "Tensors":
        for pair in site.unchecked:
            assert_equal(*pair, "a scatter's source must match its target and its index in shape")
        source, alpha = lowered((site.source, site.alpha))
        if not isinstance(source, ir.IRNode):
            source = lowering.full([], source, dtype=site.output.dtype, device=site.output.device)
        source = source if alpha == 1 else lowering.mul(source, alpha)
        return cls(lowered(site.base), [lowered(index.node) for index in site.indices], source)


class Destinations:
    """Where a site's entries go. A *place* gives an entry by its coordinate on each entry axis."""

    def __init__(self, site: ScatterSite, indices: Sequence[Any]) -> None:
        self.site, self.device = site, site.output.device
        self.shape = ir.convert_shape_to_inductor(site.shape)
        self.iteration_shape = ir.convert_shape_to_inductor(site.iteration_shape)
        self.row_extents = [self.shape[axis] for axis in site.rows]
        self.column_extents = [self.shape[axis] for axis in site.columns]
        self.entry_extents = [self.iteration_shape[axis] for axis in site.entry_axes]
        self.rows, self.width = product(self.row_extents), product(self.column_extents)
        self.entries = product(self.entry_extents)
        self._indices = [_broadcasting(index) for index in indices]

    def place(self, entry: Expr) -> Place:
        return dict(zip(self.site.entry_axes, unravel(entry, self.entry_extents), strict=True))

    def in_batch(self, row: Expr, nth: Expr) -> Place:
        """The place of the nth entry among those of the row's batch."""
        of_row = dict(zip(self.site.rows, unravel(row, self.row_extents), strict=True))
        place = {followed: of_row[axis] for axis, followed in self.site.batch_axes.items()}
        free = [axis for axis in self.site.entry_axes if axis not in place]
        extents = [self.iteration_shape[axis] for axis in free]
        return place | dict(zip(free, unravel(nth, extents), strict=True))

    def index(self, entry: Expr) -> Any:
        """The entry's value in the first index, as it was given."""
        return self._indices[0](
            self._iteration_point(self.place(entry), 0)[: self.site.indices[0].end]
        )

    def row(self, entry: Expr) -> Any:
        """The row that an entry goes to, or -1 if an index is out of range."""
        return self.row_at(self.place(entry))

    def row_at(self, entry: Place) -> Any:
        point = self._iteration_point(entry, 0)
        zero, valid = ops.constant(0, torch.int64), ops.constant(True, torch.bool)
        places = {a: ops.index_expr(point[f], torch.int64) for a, f in self.site.follows.items()}
        for index, load in zip(self.site.indices, self._indices, strict=True):
            extent = ops.index_expr(self.shape[index.axis], torch.int64)
            place = ops.to_dtype(load(point[: index.end]), torch.int64)
            if self.site.clamps:
                place = ops.maximum(place, zero)
            if self.site.wraps:
                place = ops.where(ops.lt(place, zero), ops.add(place, extent), place)
            inside = ops.logical_and(ops.ge(place, zero), ops.lt(place, extent))
            valid, places[index.axis] = ops.logical_and(valid, inside), place
        row = places[self.site.rows[0]]
        for axis in self.site.rows[1:]:
            row = ops.add(ops.mul(row, ops.index_expr(self.shape[axis], torch.int64)), places[axis])
        return ops.where(valid, row, ops.constant(-1, torch.int64))

    def row_producer(self) -> Producer:
        return Producer(self.row, [self.entries], torch.int64)

    def _iteration_point(self, entry: Place, column: Expr) -> list[Expr]:
        along_columns = [self.site.follows[axis] for axis in self.site.columns]
        places = entry | dict(zip(along_columns, unravel(column, self.column_extents), strict=True))
        return [places[axis] for axis in range(len(self.iteration_shape))]


class Target(Destinations):
    """The same, with the base and the result that the entries go into."""

    def __init__(self, site: ScatterSite, base: Any, indices: Sequence[Any], gpu: Gpu) -> None:
        super().__init__(site, indices)
        self.gpu, self.problem, self.dtype = gpu, problem_of(site), site.output.dtype
        self.reduction = Reduction(self.problem)
        self._base = _broadcasting(base)

    def base(self, row: Expr, column: Expr) -> Any:
        return self._base(self.output_point(row, column))

    def stored_base(self, for_atomics: bool = False) -> ir.TensorBox:
        """A copy that a scatter may update, laid out as the output."""

        def load(row: Expr, column: Expr, base: Any) -> Any:
            return self.reduction.for_atomic(base) if for_atomics else base

        return stored(self.lazy_output(load), self.layout())

    def output_point(self, row: Expr, column: Expr) -> list[Expr]:
        places = dict(zip(self.site.rows, unravel(row, self.row_extents), strict=True))
        places |= zip(self.site.columns, unravel(column, self.column_extents), strict=True)
        return [places[axis] for axis in range(len(self.shape))]

    def offsets_in(self, tensor: ir.IRNode) -> Callable[[Expr, Expr], Expr]:
        """Addresses in a stored tensor of the output's shape."""
        locate, rank = tensor.make_indexer(), len(tensor.get_size())
        extents = self.rows, self.width

        def offset(row: Expr, column: Expr) -> Expr:
            address = sympy.sympify(locate(self.output_point(row, column)[:rank]))
            ranges = dict(zip((row, column), extents, strict=True))
            return V.graph.sizevars.simplify_with_ranges(address, ranges)

        return offset

    def layout(self) -> ir.FixedLayout:
        rank = self.site.output.ndim
        return dense_layout(self.device, self.dtype, self.shape[:rank], self.site.order[:rank])

    def space(self) -> Space:
        def position(row: Expr, column: Expr) -> MixedRadixIndex:
            if self.problem.rows_contiguous:
                return [(row, self.rows), (column, self.width)]
            point = self.output_point(row, column)
            return [(point[axis], self.shape[axis]) for axis in self.site.order]

        return Space([self.rows, self.width], position)

    def by_cell(self, finish: Finish) -> Load:
        return lambda row, column: finish(row, column, self.base(row, column))

    def lazy_output(self, finish: Finish) -> ir.TensorBox:
        """The base is read at the point itself, since dynamic sizes would not cancel."""

        def load_point(*point: Expr) -> Any:
            point = point or (0,)
            row = ravel([point[axis] for axis in self.site.rows], self.row_extents)
            column = ravel([point[axis] for axis in self.site.columns], self.column_extents)
            return finish(row, column, self._base(point))

        return pointwise(load_point, self.shape[: self.site.output.ndim], self.dtype, self.device)


class Operands(Target):
    """The same, with what the entries send."""

    def __init__(self, site: ScatterSite, tensors: Tensors, gpu: Gpu) -> None:
        super().__init__(site, tensors.base, tensors.indices, gpu)
        self._source = _broadcasting(tensors.source)

    def message(self, entry: Expr, column: Expr) -> Any:
        """The value that an entry sends to a column of its row."""
        return self.message_at(self.place(entry), column)

    def message_at(self, entry: Place, column: Expr) -> Any:
        return self.message_at_point(self._iteration_point(entry, column))

    def message_at_point(self, point: Sequence[Expr]) -> Any:
        return ops.to_dtype(self._source(point), self.reduction.value_type)

    def message_producer(self) -> Producer:
        return Producer(self.message, [self.entries, self.width], self.reduction.value_type)

    def lifted(self, message: Load) -> list[Load]:
        """One load for each value of the state that the message becomes."""
        count = len(self.reduction.monoid.dtypes)
        return [lambda *at, i=i: self.reduction.lift(message(*at))[i] for i in range(count)]

    def state_producers(self, state: Sequence[Load], extents: Sequence[Expr]) -> list[Producer]:
        parts = zip(state, self.reduction.monoid.dtypes, strict=True)
        return [Producer(load, extents, dtype) for load, dtype in parts]


def _broadcasting(tensor: ir.IRNode) -> Callable[[Sequence[Expr]], Any]:
    """Reads the tensor at a point whose last axes line up with its own."""
    load = reader(tensor)
    # A size such as `(s + 7) // 8` may be 1 too. Tracing the broadcast has then guarded it.
    repeats = [V.graph.sizevars.statically_known_equals(size, 1) for size in tensor.get_size()]

    def read(point: Sequence[Expr]) -> Any:
        aligned = [*[0] * len(repeats), *point][len(point) :]
        return load(*(0 if same else at for at, same in zip(aligned, repeats, strict=True)))

    return read
