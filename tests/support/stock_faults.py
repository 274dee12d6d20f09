"""A reproduction of each fault of stock torch or Triton that the package works round.

Each function says whether the installed release has its fault. None goes through the plugin.
Run with names as arguments, the module prints JSON. `INTERPRETED` needs `TRITON_INTERPRET=1`, and
`OFFLINE` needs a process of its own, without the interpreter.
"""

import ast
import json
import re
import sys

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch._dynamo.exc import BackendCompilerFailed
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.codecache import PyCodeCache
from torch._inductor.compile_fx import compile_fx
from torch._inductor.exc import InductorError
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint
from triton.backends.compiler import GPUTarget
from triton.runtime.errors import InterpreterError

from inductor_addplug.workarounds import interpreter
from support import null_driver, offline

aten = torch.ops.aten

# The reproductions of each fault in `workarounds/faults.py`.
INTERPRETED = {
    # This comes first, since the others repair the interpreter.
    "INTERPRETER": ["interpreter_truncates", "interpreter_skips_assertions"],
    "MASKED_STORE_CACHE": ["masked_store_cache"],
    "MASKED_BOOL_SCALAR": ["masked_bool_scalar"],
    "UNMASKED_CONSTANT_LOAD": ["unmasked_constant_load"],
    "UNMASKED_EMPTY_REDUCTION": ["unmasked_empty_reduction"],
    "UNMASKED_LONE_STORE": ["unmasked_lone_store"],
    "STALE_ALPHA": ["stale_alpha", "stale_derived_alpha", "dropped_alpha"],
    "BOOL_ALPHA": ["bool_alpha"],
    "CONSTANT_CUMSUM": ["constant_cumsum", "scalar_constant_cumsum"],
    "FLIP_OF_RESHAPE": ["flip_of_reshape"],
    "RECOMPUTE_AFTER_OVERWRITE": ["recompute_after_overwrite"],
    "RETURNED_VIEWS": ["returned_view"],
    "SECOND_UPDATE": ["second_update"],
    "STRIDED_INDEX_FILL": ["strided_index_fill"],
    "SAVED_FALSE_STRIDES": ["saved_false_strides"],
    "SAVED_FIXED_STRIDES": ["saved_fixed_strides"],
    "COPIED_ORIGINAL_ATEN": ["copied_original_aten"],
    "LATE_CPP_BACKWARD": ["late_cpp_backward"],
}
OFFLINE = {
    "NARROW_INDEX_PRODUCT": ["narrow_index_product"],
    "PADDED_OUTPUT": ["padded_output"],
    "LANE_OVERFLOW": ["lane_overflow"],
    "SPLIT_SCAN": ["split_scan", "split_scan_of_broadcast"],
    "SCAN_SHORTER_THAN_A_VECTOR": ["scan_shorter_than_a_vector"],
    "TUNING_BLOCK": ["tuning_block_runs_all"],
}


def interpreter_truncates():
    """The interpreter truncates to bfloat16, where a GPU rounds to the nearest."""

    @triton.jit
    def narrow(source, out):
        tl.store(out, tl.load(source).to(tl.bfloat16))

    source, out = torch.tensor([1.007]), torch.empty(1, dtype=torch.bfloat16)
    narrow[1,](source, out)
    return not torch.equal(out, source.bfloat16())


def interpreter_skips_assertions():
    """The interpreter runs on past a failed assertion, and so past a bad index."""

    @triton.jit
    def fails():
        tl.device_assert(tl.program_id(0) < 0, "planted")

    try:
        fails[1,]()
    except InterpreterError:
        return False
    return True


def masked_store_cache():
    """A pad loses its fill value when it is fused with the kernel that computes its input."""
    return _differs(lambda x: F.pad(x.sum(1)[:-1], (0, 1), value=5), torch.ones(4, 64))


def unmasked_lone_store():
    """Lanes past the last entry also store, if the target has a single element."""
    args = torch.zeros(1), torch.zeros(73, dtype=torch.int64), torch.ones(73)
    return _differs(lambda target, index, values: target.index_put((index,), values + 1), *args)


def masked_bool_scalar():
    """A pad of a single bool is filled with True."""
    return _differs(lambda x: F.pad(x, (2, 0)), torch.tensor([False]))


def unmasked_constant_load():
    """One element of a pad is read from outside the padded tensor, and then thrown away."""
    x = torch.ones(9)[1:]  # The stray read stays within the storage.
    _, modules = run_and_get_code(_compile(lambda x: x + F.pad(x, (1, 0))[0]), x)
    return bool(re.search(r"tl\.load\(\w+ \+ \(-1\)\)", "".join(modules)))


def unmasked_empty_reduction():
    """A sum of at most one element has no mask, and so counts an element even if there is none."""

    def fn(x, keep):
        # The rows are expanded, since an unmasked read of an empty tensor would crash.
        return x.expand(keep.nonzero().shape[0], 4).sum(0)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        return _differs(fn, torch.ones(4), torch.tensor([False]))


def returned_view():
    """A view of an updated input gets the strides and the offset of the new value."""

    def fn(x):
        return x.index_add_(0, torch.arange(len(x)), x * 2)[len(x) // 2 :]

    x = torch.arange(48.0).view(8, 6)[2:, 1:5]
    # Inductor would hide the fault here, by computing in place.
    return not torch.equal(torch.compile(fn, backend="aot_eager", dynamic=True)(x), x[3:])


def narrow_index_product():
    """An int32 index is multiplied by its stride in 32 bits, though the table needs 64."""
    # Plain indexing would hide the fault from torch 2.13 on, where wrapping an index widens it.
    args = _meta(3, dtype=torch.int32), _meta(1_100_000, 2000)
    code = _generate(lambda index, table: F.embedding(index, table), *args)
    source, name = re.search(r"(@triton.jit\ndef (\w+).*\n(?:    .*\n)+)", code).groups()
    kernel = getattr(
        PyCodeCache.load(f"import triton\nimport triton.language as tl\n{source}"), name
    )
    signature = ast.literal_eval(re.search(r"'signature': (\{.*?\})", code)[1])
    ttir = _assemble(kernel, signature, {"XBLOCK": 128})["ttir"]
    strides = re.findall(r"(%\w+) = arith.constant dense<2000> : tensor<\d+xi32>", ttir)
    return any(re.search(rf"arith.muli .*{stride}\b", ttir) for stride in strides)


def lane_overflow():
    """Triton lets an overflow in an unused vector lane run into the lane that holds an address."""

    # The fault depends on the exact arithmetic, down to the masks that are always true.
    @triton.jit
    def sums_by_head(first, second, x, first_sums, second_sums):
        group = tl.program_id(1) * 4 + tl.arange(0, 4)[:, None, None]
        column = tl.program_id(0) * 32 + tl.arange(0, 32)[None, :, None]
        inside = (column < 32) & (group < 4252)
        chunk, head = group // 4, group % 4
        one, two = tl.zeros([4, 32, 4], tl.float32), tl.zeros([4, 32, 4], tl.float32)
        for start in range(0, 160, 4):
            row = start + tl.arange(0, 4)[None, None, :]
            live = inside & (row < 160) & (row + 160 * chunk < 170_000)
            at = tl.broadcast_to(head + 4 * row + 640 * chunk, [4, 32, 4])
            weight = tl.load(first + at, live, 0.0)
            value = tl.load(x + (column + 32 * head + 128 * row + 20480 * chunk), live, 0.0)
            one = tl.where(inside & (row < 160), one + weight * value, one)
            two = tl.where(inside & (row < 160), two + tl.load(second + at, live, 0.0) * value, two)
        tl.store(first_sums + (column + 32 * group), tl.sum(one, 2)[:, :, None], inside)
        tl.store(second_sums + (column + 32 * group), tl.sum(two, 2)[:, :, None], inside)

    ptx = _assemble(sums_by_head, dict.fromkeys(sums_by_head.arg_names, "*fp32"), warps=2)["ptx"]
    return bool(re.search(r"mul\.wide.*, 2147483648;", ptx))


def split_scan():
    """A long float scan groups its sums by a look-back, which depends on the timing of programs."""
    return "decoupled_lookback" in _generate(lambda x: x.cumsum(0), _meta(2**21))


def split_scan_of_broadcast():
    """A long scan does not compile if an operand is broadcast along it."""
    try:
        _generate(lambda x, bias: (x + bias).cumsum(1), _meta(4, 2**16), _meta(4, 1))
    except InductorError as error:
        if "list indices must be integers or slices, not NoneType" not in str(error):
            raise
        return True
    return False


def stale_alpha():
    """A changing float keeps an earlier value as `alpha` if it is an operand too."""
    return _misses_a_change(lambda x, scale: torch.add(x, x, alpha=scale) + scale)


def stale_derived_alpha():
    """An `alpha` that is computed from a changing float operand keeps an earlier value."""
    return _misses_a_change(lambda x, scale: torch.add(x * scale, x, alpha=scale + 1))


def dropped_alpha():
    """A constant `alpha` is dropped when it scales a float that changes between calls."""
    return _misses_a_change(lambda x, step: torch.add(x, step, alpha=2))


def bool_alpha():
    """Under an integer `alpha` that changes between calls, bools are added as integers."""

    def fn(x, y, counts, alpha):
        return torch.add(x, y, alpha=alpha) + counts

    flags = torch.tensor([True, False, True, False]), torch.tensor([True, True, False, False])
    return _differs(fn, *flags, torch.arange(4), 3, dynamic=True)


def constant_cumsum():
    """The `cumsum` of a constant ignores `dtype=`."""

    def fn(x):
        return torch.ones(x.shape, dtype=torch.bool).cumsum(0, dtype=torch.float16)

    return _differs(fn, torch.ones(5))


def scalar_constant_cumsum():
    """The `cumsum` of a constant with no dimensions does not compile."""
    try:
        _compile(lambda x: x.new_full((), 2.5).cumsum(0) + x)(torch.ones(5))
    except InductorError as error:
        if not isinstance(error.inner_exception, IndexError):
            raise
        return True
    return False


def flip_of_reshape():
    """A flip that is fused with a reshape takes the remainder of a negative index."""
    # The input lies inside a larger tensor, so that the stray reads are harmless.
    x = torch.arange(200.0)[100:108].view(4, 2)
    return _differs(lambda x: x.t().flatten().repeat_interleave(2)[:9].flip(0), x)


def recompute_after_overwrite():
    """The backward recomputes a value from an input that the forward has since overwritten."""

    def fn(x, weight):
        result = x.sin() * weight
        x.add_(1)
        return result

    return _gradient_differs(fn, torch.arange(8.0), torch.ones(8))


def second_update():
    """The second update of a buffer shares a kernel with reads of its other places."""

    def fn(x, y):
        y.mul_(2)
        return x.add_(x.flip(0)) * 1

    def result(run):
        whole = torch.arange(4001.0)
        return run(whole[:-1], whole[1:])

    return not torch.equal(result(_compile(fn)), result(fn))


def strided_index_fill():
    """`index_fill` of a transposed tensor does not compile."""
    try:
        _compile(lambda x, index: x.t().index_fill(0, index, 0))(torch.ones(3, 4), torch.arange(2))
    except BackendCompilerFailed as error:
        if "copy_" not in str(error):
            raise
        return True
    return False


def saved_false_strides():
    """A `select_scatter` of an expanded tensor is saved with a stride of 0, and loses elements."""

    def fn(x, row, weight):
        return torch.select_scatter(x.expand(4, 8), row, 0, 1) * weight

    return _gradient_differs(fn, torch.ones(8), torch.arange(8.0), torch.ones(4, 8))


def saved_fixed_strides():
    """Backward is compiled for the stride that a saved column had at the first call."""

    def fn(x, index):
        column = F.embedding(index.new_zeros(len(x)), x).t().clamp(-3, 3)[:, :1]
        return checkpoint(lambda column: column[index].sin(), column, use_reentrant=False)

    compiled, index = _compile(fn, dynamic=True), torch.zeros(9, dtype=torch.int64)
    try:
        for width in (8, 16):
            compiled(torch.ones(width, 3, requires_grad=True), index).sum().backward()
    except AssertionError as error:
        return "stride" in str(error)
    return False


def padded_output():
    """A returned view gets padded rows if another view of its base is lowered first."""

    def fn(*terms):
        stored = sum(terms)
        return stored[1:].sum(), stored[:1]

    code = _generate(fn, *(torch.empty(2, 7, 2047, device="meta") for _ in range(6)))
    return "2048, 1)" in re.search(r"return \(buf.*", code)[0]


def scan_shorter_than_a_vector():
    """Triton cannot compile a scan that is shorter than the vectors that store its result."""

    @triton.jit
    def spread(out):
        total = tl.cumsum(tl.full([1, 1], 0, tl.int32) + tl.program_id(0), 1)
        tl.store(out + tl.arange(0, 256)[None, :], total)

    try:
        _assemble(spread, {"out": "*i32"})
    except RuntimeError as error:
        if "PassManager::run failed" not in str(error):
            raise
        return True
    return False


def tuning_block_runs_all():
    """The block that tunes while compiling launches a kernel whose made-up indices are invalid."""

    def fn(x, index):
        return x.index_select(0, index - 1) + 1

    null_driver.install()
    null_driver.launched.clear()
    args = _meta(1000, 256), _meta(5000, dtype=torch.int64)
    _generate(fn, *args, options={"triton.autotune_at_compile_time": True})
    return bool(null_driver.launched)


def copied_original_aten():
    """A decomposed node records a copy of its operator, which is not equal to the operator."""
    recorded = []

    def keep(graph):
        recorded.extend(node.meta.get("original_aten") for node in graph.nodes)

    x, index = torch.ones(4), torch.arange(4)
    _compile(lambda x, i: x.index_add(0, i, x), post_grad_custom_pre_pass=keep)(x, index)
    named = [op for op in recorded if str(op) == str(aten.index_add.default)]
    assert named, recorded
    return any(op != aten.index_add.default for op in named)


def _compile(fn, dynamic=None, **options):
    interpreter.install()
    options |= {"cpu_backend": "triton"}  # This needs no C++ compiler.
    return torch.compile(fn, backend="inductor", fullgraph=True, dynamic=dynamic, options=options)


def late_cpp_backward():
    """Forward is told to keep its kernels' binaries, and backward is not."""
    keeps = []

    def note(module, *_, **__):
        keeps.append(torch._inductor.config.triton.store_cubin)
        return make_boxed_func(module.forward)

    def backend(module, inputs):
        return compile_fx(module, inputs, note, config_patches={"cpp_wrapper": True})

    with torch._functorch.config.patch(enable_autograd_cache=False):
        torch.compile(torch.sin, backend=backend)(
            torch.ones(3, requires_grad=True)
        ).sum().backward()
    return keeps == [True, False]


def _differs(fn, *args, dynamic=None):
    got, want = _compile(fn, dynamic)(*args), fn(*args)
    return got.dtype != want.dtype or not torch.equal(got, want)


def _misses_a_change(fn):
    """A stale value comes out of the cache of traced graphs, so that cache must be on."""
    compiled, x = _compile(fn), torch.ones(4)
    return any(not torch.equal(compiled(x, s), fn(x, s)) for s in (0.5, 0.25, -3.0, 1.5))


def _gradient_differs(fn, *args):
    """The gradient is that of the last argument."""

    def gradient(fn):
        *others, leaf = (arg.clone() for arg in args)
        return torch.autograd.grad(fn(*others, leaf.requires_grad_()).sum(), leaf)[0]

    return not torch.allclose(gradient(_compile(fn)), gradient(fn))


def _meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def _generate(fn, *args, options=None):
    """The module that stock would load on an H100."""
    offline.pretend(offline.H100)
    with offline.without_the_plugin():
        return offline.generate(fn, args, options=options)


def _assemble(kernel, signature, constants=None, warps=4):
    """Each stage of a Triton kernel's code for an H100, with its pointers aligned."""
    pointers = [number for number, kind in enumerate(signature.values()) if kind.startswith("*")]
    aligned = {(number,): [["tt.divisibility", 16]] for number in pointers}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": warps}).asm


def _shows(name):
    torch.compiler.reset()
    return globals()[name]()


if __name__ == "__main__":
    print(json.dumps({name: _shows(name) for name in sys.argv[1:]}))
