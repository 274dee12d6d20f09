"""A Hypothesis strategy for small programs of views, pointwise operators, scatters and scans.

A program is run in eager while it is drawn, for each of its calls. So a step may be any
expression: it is kept only if eager accepts it and its result stays small.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

from inductor_addplug import ops
from support.harness import cotangents, whole_storage
from support.steps import (
    ATTENTION,
    ATTENTION_PARTS,
    DRAWS,
    FAMILIES,
    GATHERS,
    GRAPHS,
    IN_PLACE,
    MISTAKES,
    POINTWISE,
    ROUNDING,
    TIE_BREAKING,
)

SMALL = [3, 1, 2, 4, 5, 7, 8, 9]
EDGES = [2**bits + offset for bits in range(4, 9) for offset in (0, -1, 1)]
LONG = [2**bits + offset for bits in (9, 10, 11, 12, 13) for offset in (0, -1, 1)] + [33_001]
DTYPES = ["float32", "float64", "bfloat16", "float16", "int64", "int32", "int16", "int8", "uint8"]
MOST_ELEMENTS = 40_000
# The interpreter is slow at scatters, most of all at those that are planned as small.
MOST_SCATTERED = {True: 2500, False: 128}
LARGEST_VALUE = 2**13  # far from where float16 overflows
NAMES = {"torch": torch, "F": F, "ops": ops}


@dataclass(frozen=True)
class Input:
    name: str
    dtype: str
    shapes: tuple  # in each call
    bounds: tuple = ()  # of an index, in each call
    pattern: str = "even"
    order: tuple = ()  # its axes in memory
    margin: int = 0  # it is a slice of something larger
    overlaps: str = ""  # it lies one element before this input, in the same memory
    numbers: tuple = ()  # it is a Python number, with these values in the calls

    def make(self, call, earlier):
        if self.numbers:
            return self.numbers[call]
        shape, dtype = self.shapes[call], getattr(torch, self.dtype)
        if self.overlaps:
            other = earlier[self.overlaps]
            return other.as_strided(shape, other.stride(), max(other.storage_offset() - 1, 0))
        order = self.order or range(len(shape))
        room = [shape[axis] + self.margin for axis in order]
        generator = torch.Generator().manual_seed(3 * int(self.name[1:]) + call)
        values = self._values(torch.rand(room, generator=generator), call, dtype).to(dtype)
        view = values.permute([order.index(axis) for axis in range(len(shape))])
        return view[tuple(slice(self.margin // 2, self.margin // 2 + size) for size in shape)]

    def _values(self, noise, call, dtype):
        if self.bounds:
            spread = {"hub": noise**6, "sorted": noise.sort().values, "same": noise * 0 + 0.99}
            return (spread.get(self.pattern, noise) * self.bounds[call]).floor()
        if dtype == torch.bool:
            return noise < 0.3
        # Small integers, so that most sums are exact and ties are common.
        values = (noise * 7).floor() - 3 * dtype.is_signed
        if self.pattern == "special" and dtype.is_floating_point:
            rare = noise * 1000 % 1 * max(noise.numel() / 2, 6)
            for below, special in enumerate([math.nan, math.inf, -math.inf]):
                values[rare.floor() == below] = special
        return values


@dataclass(frozen=True)
class Program:
    lines: tuple
    outputs: tuple
    inputs: tuple
    dtype: str
    calls: int
    grad: bool
    frozen: tuple  # float inputs that need no gradient
    changes_inputs: bool  # between forward and backward, those that eager does not save
    is_mistake: bool  # eager rejects the last line
    dynamic: bool
    bounded: bool  # sizes that change are marked with `mark_dynamic(min=, max=)`
    deterministic: bool
    force: bool
    few_cores: bool  # so that tiny sizes get the plans of large ones
    tile: int | None  # which of each kernel's candidate configs runs; None: tuning decides
    own_symbols: bool  # dynamic sizes that are equal do not share one

    @property
    def source(self):
        header = f"def fn({', '.join(one.name for one in self.inputs)}):"
        return "\n    ".join([header, *self.lines, f"return {', '.join(self.outputs)},"])

    @property
    def draws(self):
        return "torch.poisson" in self.source

    def function(self):
        scope = dict(NAMES)
        exec(self.source, scope)
        return scope["fn"]

    def arguments(self, call):
        made = {}
        for one in self.inputs:
            made[one.name] = one.make(call, made)
        return list(made.values())

    def saved_inputs(self, fn, args):
        """The names of those that backward holds on to."""
        tensors, _ = self._prepare(args)
        saved = _saved_for_backward(fn(*args))
        return {name for name, t in tensors.items() if any(_share_memory(t, s) for s in saved)}

    def _prepare(self, args):
        tensors = {o.name: a for o, a in zip(self.inputs, args, strict=True) if torch.is_tensor(a)}
        trained = (t for name, t in tensors.items() if name not in self.frozen)
        return tensors, [t.requires_grad_() for t in trained if self.grad and t.is_floating_point()]

    def observe(self, fn, args, changing=()):
        """Calls `fn`. The inputs named in `changing` are overwritten before backward."""
        tensors, leaves = self._prepare(args)
        torch.manual_seed(0)
        outputs = fn(*args)
        seen = Observation(
            [(output.dtype, output.shape) for output in outputs],
            list(map(_strides, outputs)),
            [
                [name for name, t in tensors.items() if o.numel() and _share_memory(o, t)]
                for o in outputs
            ],
            [output.detach().clone() for output in outputs],
            [whole_storage(tensor.detach()).clone() for tensor in tensors.values()],
        )
        for name in changing:
            whole_storage(tensors[name].detach()).zero_()
            torch.autograd.graph.increment_version(tensors[name])
        if live := [output for output in outputs if output.requires_grad]:
            seeds = cotangents(live)
            seen.gradients = torch.autograd.grad(live, leaves, seeds, materialize_grads=True)
        return seen


@dataclass
class Observation:
    kinds: list  # the dtype and shape of each output
    strides: list
    aliases: list  # for each output, the inputs whose memory it shares
    outputs: list
    inputs: list  # their memory after the forward
    gradients: tuple = ()

    @property
    def results(self):
        return [*self.outputs, *self.inputs, *self.gradients]


def _saved_for_backward(outputs):
    saved, nodes = [], [output.grad_fn for output in outputs]
    for node in filter(None, nodes):
        names = (name for name in dir(node) if name.startswith(("_saved", "saved_tensors")))
        saved += filter(torch.is_tensor, tree_leaves([getattr(node, name) for name in names]))
        nodes += [earlier for earlier, _ in node.next_functions if earlier not in nodes]
    return saved


def _strides(tensor):
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [stride for size, stride in pairs if size > 1 and tensor.numel()]


def _share_memory(a, b):
    storages = a.untyped_storage(), b.untyped_storage()
    return storages[0].nbytes() and storages[0].data_ptr() == storages[1].data_ptr()


def _pick(draw, options):
    """From booleans: Hypothesis mixes our source's constants into its integers, so with those
    any edit would change every seeded program."""
    bits = [draw(st.booleans()) for _ in range(len(options).bit_length() + 2)]
    return options[sum(bit << place for place, bit in enumerate(bits)) % len(options)]


class Draft:
    """A program so far, with the value of each name in each call."""

    def __init__(self, draw, dynamic, special, force):
        self.draw, self.dynamic, self.special = draw, dynamic, special
        self.most_scattered = MOST_ELEMENTS if torch.cuda.is_available() else MOST_SCATTERED[force]
        self.has_heads = False  # as in graph attention: nodes, heads and features
        self.calls = 3 if dynamic else 2
        self.scopes = [dict(NAMES) for _ in range(self.calls)]
        self.inputs, self.lines, self.data, self.rounded = [], [], [], set()
        self.versions = {}  # of each input, before any step

    def pick(self, options):
        return _pick(self.draw, options)

    def shuffled(self, items):
        left = list(items)
        return [left.pop(self.pick(range(len(left)))) for _ in items]

    def size(self, room):
        """A size for each call. Dynamo specialises on 1, so that stays."""
        options = self.pick([SMALL, EDGES, SMALL, EDGES, LONG])
        size = self.pick([n for n in options if n <= room] or SMALL[:3])
        later = [size + 8, size, size + 1, size + 16, min(5 * size, 2 * room + 2), size // 3 + 2]
        if not self.dynamic or size == 1:
            return self.fixed(size)
        return size, self.pick(later), self.pick([*later, 2, 3, 2, 1])

    def fixed(self, size):
        return (size,) * self.calls

    def shapes(self, name):
        return tuple(tuple(scope[name].shape) for scope in self.scopes)

    def dtype(self, name):
        return str(self.scopes[0][name].dtype).removeprefix("torch.")

    def add_input(self, prefix, dtype, shapes, **fields):
        rank = len(shapes[0])
        if rank > 1 and self.pick([False, False, True]):
            fields["order"] = tuple(self.shuffled(range(rank)))
        name, margin = f"{prefix}{len(self.inputs)}", self.pick([0, 0, 0, 3, 8])
        self.inputs.append(Input(name, dtype, shapes, margin=margin, **fields))
        for call, scope in enumerate(self.scopes):
            scope[name] = self.inputs[-1].make(call, scope)
        self.versions[name] = self.scopes[0][name]._version
        return name

    def add_number(self, dtype):
        values = (0.5, 2.0, -0.25) if "float" in dtype else (2, 3, 5)
        self.inputs.append(Input(f"s{len(self.inputs)}", "", (), numbers=values))
        for call, scope in enumerate(self.scopes):
            scope[self.inputs[-1].name] = values[call]
        return self.inputs[-1].name

    def tensor(self, dtype, shapes):
        """One that the program has already, or a new input."""
        alike = [n for n in self.data if (self.dtype(n), self.shapes(n)) == (dtype, shapes)]
        source = self.pick(["new", "old", "old", "overlapping"]) if alike else "new"
        if source == "old":
            return self.pick(alike[::-1])
        # Torch itself fails on overlapping inputs of dynamic size that are updated.
        may_overlap = source == "overlapping" and alike[0][0] == "x" and not self.dynamic
        overlaps = alike[0] if may_overlap else ""
        pattern = "special" if self.special else "even"
        self.data.append(self.add_input("x", dtype, shapes, pattern=pattern, overlaps=overlaps))
        return self.data[-1]

    def index(self, shapes, bounds, dtypes=("int64",)):
        for one in self.inputs:
            fits = (one.shapes, one.bounds) == (shapes, bounds) and one.dtype in dtypes
            if fits and self.pick([True, True, False]):
                return one.name
        pattern = self.pick(["even", "hub", "even", "hub", "sorted", "same"])
        return self.add_input("i", self.pick(dtypes), shapes, bounds=bounds, pattern=pattern)

    def attempt(self, step, x):
        """Adds the step, unless its result is unfit. Eager must refuse a mistake, and no other."""
        slots, inputs, data = Slots(self, x), len(self.inputs), len(self.data)
        name = f"t{len(self.lines)}"
        line = f"{name} = {step.format_map(slots)}"
        is_rounded = any(other in line for other in self.rounded)
        is_indexed = {"rows", "entries"} & vars(slots).keys()
        is_slow = is_indexed and max(map(math.prod, slots.shapes)) > 4 * self.most_scattered
        # Rounding may break a tie either way.
        if not is_slow and not (is_rounded and step in TIE_BREAKING):
            runs = [_runs(line, scope) for scope in self.scopes]
            if not any(runs) if step in MISTAKES else all(runs) and self._is_fit(name, step):
                self.lines.append(line)
                self.data.append(name)
                if is_rounded or step in ROUNDING:
                    self.rounded.update(self.data if step in IN_PLACE else [name])
                return True
        del self.inputs[inputs:], self.data[data:]
        return False

    def _is_fit(self, name, step):
        tensors = [scope[name] for scope in self.scopes]
        if not tensors[0].ndim or not any(tensor.numel() for tensor in tensors):
            return False
        # An update cannot be taken back.
        return step in IN_PLACE or all(map(self._is_modest, tensors))

    def _is_modest(self, tensor):
        if tensor.numel() > 2 * MOST_ELEMENTS:
            return False
        # Where no input holds an infinity, one in a result is an overflow.
        finite = tensor.nan_to_num(0, 0, 0) if self.special else tensor
        return not tensor.is_floating_point() or not (finite.abs() > LARGEST_VALUE).any()


def _runs(line, scope):
    try:
        exec(line, scope)
    except (RuntimeError, IndexError, TypeError, ValueError):
        return False
    return True


class Slots:
    """What a step may name, drawn when first asked for. `steps.py` has the legend."""

    def __init__(self, draft, x):
        self.draft, self.x, self.shapes, self.dtype = draft, x, draft.shapes(x), draft.dtype(x)
        self.rank = len(self.shapes[0])
        self.d = 0 if draft.has_heads else draft.pick(range(self.rank))
        self.length = tuple(shape[self.d] for shape in self.shapes)
        self.at = ":, " * self.d
        self.along = [-1 if axis == self.d else 1 for axis in range(self.rank)]

    def __getitem__(self, name):
        return getattr(self, name)

    def _resized(self, sizes):
        pairs = zip(self.shapes, sizes, strict=True)
        return tuple((*shape[: self.d], size, *shape[self.d + 1 :]) for shape, size in pairs)

    def _size(self, known):
        """Often one that an index has already, so that indices are shared."""
        room = self.draft.most_scattered * self.length[0] // max(math.prod(self.shapes[0]), 1)
        known = [sizes for sizes in known if sizes[0] <= room]
        reuse = known and self.draft.pick([True, True, False])
        return self.draft.pick(known) if reuse else self.draft.size(room)

    def _vector(self, sizes, bounds, dtypes=("int64",)):
        return self.draft.index(tuple((size,) for size in sizes), bounds, dtypes)

    def _index_lengths(self):
        return [tuple(s[0] for s in one.shapes) for one in self.draft.inputs if one.bounds]

    @cached_property
    def rows(self):
        known = [one.bounds for one in self.draft.inputs if one.bounds]
        return self._size([*known, self.length])

    @cached_property
    def entries(self):
        return self._size(self._index_lengths())

    @cached_property
    def y(self):
        return self.draft.tensor(self.dtype, self.shapes)

    @cached_property
    def wide(self):
        return self.draft.tensor("float32" if "float" in self.dtype else "int32", self.shapes)

    @cached_property
    def row(self):
        return self.draft.tensor(self.dtype, self._resized(self.draft.fixed(1)))

    @cached_property
    def weight(self):
        vector = self.draft.tensor(self.dtype, tuple((size,) for size in self.length))
        return f"{vector}.view({self.along})"

    @cached_property
    def flags(self):
        return self.draft.add_input("b", "bool", tuple((size,) for size in self.length))

    @cached_property
    def table(self):
        return self.draft.tensor(self.dtype, self._resized(self.rows))

    @cached_property
    def zeros(self):
        sizes = [f"{self.x}.size({axis})" for axis in range(self.rank)]
        sizes[self.d] = f"{self.table}.size({self.d})" if self.draft.dynamic else str(self.rows[0])
        return f"{self.x}.new_zeros({', '.join(sizes)})"

    @cached_property
    def base(self):
        return self[self.draft.pick(["zeros", "table"])]

    @cached_property
    def to(self):
        return self._vector(self.length, self.rows, ("int64", "int64", "int32"))

    @cached_property
    def spread(self):
        form = self.draft.pick(["expanded", "expanded", "expanded", "full", "full", "patched"])
        if form == "full":
            return self.draft.index(self.shapes, self.rows)
        expanded = f"{self._vector(self.length, self.rows)}.view({self.along}).expand_as({self.x})"
        if form == "expanded":
            return expanded
        patch = f"{self.draft.index(self.shapes, self.rows)}[..., 0]"
        return f"{expanded}.select_scatter({patch}, -1, 0)"

    @cached_property
    def src(self):
        return self._vector(self.entries, self.length)

    @cached_property
    def dst(self):
        return self._vector(self.entries, self.length)

    @cached_property
    def values(self):
        return self.draft.tensor(self.dtype, self._resized(self.entries))

    @cached_property
    def edge(self):
        return self.draft.tensor(self.dtype, tuple((size,) for size in self.entries))

    @cached_property
    def offsets(self):
        bags = self.draft.size(64)
        shapes = tuple((size,) for size in bags)
        ends = self.draft.add_input("i", "int64", shapes, bounds=self.entries, pattern="sorted")
        return f"F.pad({ends}, (1, 0))"

    @cached_property
    def number(self):
        return self.draft.add_number(self.dtype)

    @cached_property
    def memory(self):
        return self.draft.add_input("m", self.dtype, self.shapes)

    @cached_property
    def scan(self):
        return self.draft.pick(["cumsum", "cumsum", "clamp(0, 1).detach().cumprod"])

    @cached_property
    def attention(self):
        return ", ".join(self.draft.pick(part).format_map(self) for part in ATTENTION_PARTS)

    @cached_property
    def reduce(self):
        return repr(self.draft.pick(["amax", "amin"]))

    @cached_property
    def switch(self):
        return self.draft.pick([False, True])

    @cached_property
    def other_switch(self):
        return self.draft.pick([False, True])


@st.composite
def programs(draw, most_steps=5):
    def sometimes(one_in):
        return _pick(draw, range(one_in)) == one_in - 1

    dtype = _pick(draw, [*DTYPES[:4], *DTYPES[:3], *DTYPES, "bool"])
    grad, dynamic, force = "float" in dtype and sometimes(2), sometimes(3), not sometimes(3)
    draft = Draft(draw, dynamic, special=not grad and sometimes(3), force=force)
    sizes, most = [], MOST_ELEMENTS if sometimes(6) else draft.most_scattered
    draft.has_heads = "float" in dtype and force and sometimes(4)
    if draft.has_heads:
        heads, width = draft.pick([2, 3, 1]), draft.pick([16, 8, 20, 33, 64])
        sizes = [draft.size(draft.most_scattered // 300), draft.fixed(heads), draft.fixed(width)]
    else:
        for _ in range(draft.pick([2, 1, 2, 2, 3])):
            sizes.append(draft.size(most // math.prod(size for size, *_ in sizes)))
        sizes = draft.shuffled(sizes)
    draft.tensor(dtype, tuple(zip(*sizes, strict=True)))
    families = [GRAPHS, GRAPHS, ATTENTION, GATHERS, POINTWISE] if draft.has_heads else FAMILIES

    def latest():
        results = [name for name in draft.data if name[0] == "t"]
        return draft.pick(draft.data) if sometimes(4) or not results else results[-1]

    length = min(draft.pick([1, 2, 2, 3, 3, 4, 5]), most_steps)
    for _ in range(3 * length):
        if len(draft.lines) < length:
            # Draws are compared on the device, whose eager has no kernels for some other types.
            family = DRAWS if dtype == "float32" and sometimes(8) else draft.pick(families)
            draft.attempt(draft.pick(family), latest())
    is_mistake = sometimes(25) and draft.attempt(draft.pick(MISTAKES), latest())
    if not draft.lines:
        draft.lines.append("t0 = x0.cumsum(0)")

    results = [f"t{number}" for number in range(len(draft.lines))]
    unread = [name for n, name in enumerate(results) if name not in "".join(draft.lines[n + 1 :])]
    outputs = dict.fromkeys([*unread, draft.pick([*results[::-1], draft.data[0]])])
    # Torch itself returns the wrong view of an input that overlaps an updated one.
    copy = ".clone()" if any(one.overlaps for one in draft.inputs) else ""
    # Autograd allows no update of an input that needs a gradient.
    frozen = [
        one.name
        for one in draft.inputs
        if "float" in one.dtype
        and (
            one.name[0] == "m"
            or draft.scopes[0][one.name]._version > draft.versions[one.name]
            or sometimes(4)
        )
    ]
    program = Program(
        tuple(draft.lines),
        tuple(name + copy for name in outputs),
        tuple(draft.inputs),
        dtype,
        draft.calls,
        grad,
        tuple(frozen),
        changes_inputs=grad and sometimes(3),
        is_mistake=is_mistake,
        dynamic=dynamic,
        bounded=dynamic and sometimes(3),
        deterministic=sometimes(4),
        force=force,
        few_cores=sometimes(3),
        tile=draft.pick([0, 1, 2, 3, 0, 1, 2, 3, None]),
        own_symbols=dynamic and sometimes(3),
    )
    return (
        program if _has_gradients(program) else replace(program, grad=False, changes_inputs=False)
    )


def _has_gradients(program):
    """An update in place may overwrite something that backward needs."""
    if not program.grad:
        return False
    try:
        return all(
            program.observe(program.function(), program.arguments(call)).gradients
            for call in range(program.calls)
        )
    except (RuntimeError, IndexError):
        return False


def sample(number, most_steps=5):
    """The program with this number."""
    drawn = []

    @seed(number)
    @settings(
        max_examples=2,  # the first is always the simplest
        phases=[Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(programs(most_steps))
    def collect(program):
        drawn.append(program)

    collect()
    return drawn[-1]
