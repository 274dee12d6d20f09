"""One backend's step: a call, and the backward of whatever it returns that needs a gradient."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .reach import tensors_in
from .snapshot import Snapshot


class Arguments:
    """The user's, less any history: backward must not run into their graph, or free it."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # Unlike other tensors, a view cannot be rid of a history that a call gives it.
        stand_ins = {
            id(x): _marked_like(x, x.data.requires_grad_(x.requires_grad))
            for x in tree_leaves((args, kwargs))
            if isinstance(x, Tensor) and not (x.is_leaf and x._base is None)
        }
        self.given = _replaced((args, kwargs), stand_ins)
        self._computed = [x for x in stand_ins.values() if x.requires_grad]

    def for_a_call(self) -> Any:
        links = {id(x): _marked_like(x, _Computed.apply(x)) for x in self._computed}
        return _replaced(self.given, links)


class _Computed(torch.autograd.Function):
    """The same memory, but not a leaf, so that it may be updated in place."""

    @staticmethod
    def forward(_: Any, tensor: Tensor) -> Tensor:
        return tensor.data

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:
        return gradient


def _marked_like(given: Tensor, tensor: Tensor) -> Tensor:
    vars(tensor).update(vars(given))  # `mark_dynamic` keeps its marks there.
    return tensor


def _replaced(tree: Any, by_id: dict[int, Tensor]) -> Any:
    return tree_map_only(Tensor, lambda x: by_id.get(id(x), x), tree) if by_id else tree


class Step:
    def __init__(self, run: Callable[..., Any], arguments: Arguments) -> None:
        self._run, self._arguments = run, arguments
        self.devices: set[torch.device] = set()  # those of its outputs
        self._leaves: list[Tensor] = []
        self._undoings: list[Callable[[], Any]] = []
        self._seeds: dict[str, Tensor] = {}

    @property
    def has_backward(self) -> bool:
        return bool(self._leaves)

    def compile(self, snapshot: Snapshot) -> None:
        """The first call, which also finds what backward is for."""
        outputs = self.forward()
        self._undoings = snapshot.between_steps()
        tensors = tensors_in(outputs).values()
        self.devices = {tensor.device for tensor in tensors}
        self._leaves = list(_leaves(tensors, snapshot.histories))
        try:
            self.backward(outputs)
        except RuntimeError as error:
            if "backward through the graph a second time" not in str(error):
                raise
            self._leaves = []  # The function has run its own backward.

    def forward(self) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        for undo in self._undoings:
            undo()
        args, kwargs = self._arguments.for_a_call()
        return self._run(*args, **kwargs)

    def backward(self, outputs: Any) -> dict[int, Tensor]:
        """Gradients, by the id of their leaf. No `.grad` is written."""
        if not self._leaves:
            return {}
        live = {path: x for path, x in tensors_in(outputs).items() if x.grad_fn is not None}
        seeds = [self._seed(position, *pair) for position, pair in enumerate(live.items())]
        # A leaf that the function makes itself is another one at each call, and so is unused.
        gradients = torch.autograd.grad([*live.values()], self._leaves, seeds, allow_unused=True)
        pairs = zip(self._leaves, gradients, strict=True)
        return {id(leaf): gradient for leaf, gradient in pairs if gradient is not None}

    def whole(self) -> None:
        self.backward(self.forward())

    def _seed(self, position: int, path: str, output: Tensor) -> Tensor:
        """Random, since the gradient of a plain sum vanishes behind a softmax or a norm."""
        if path not in self._seeds or self._seeds[path].shape != output.shape:
            generator = torch.Generator(output.device).manual_seed(position)
            like = {"dtype": output.dtype, "device": output.device}
            values = torch.randn(output.shape, generator=generator, **like)
            self._seeds[path] = torch.empty_like(output.detach()).copy_(values)
        return self._seeds[path]


def _leaves(outputs: Iterable[Tensor], earlier: set[Any]) -> Iterator[Tensor]:
    waiting, seen = [output.grad_fn for output in outputs], {None}
    while waiting:
        if (node := waiting.pop()) in seen:
            continue
        if node in earlier:
            raise ValueError(
                "the function reads a tensor that was computed before the call and needs a "
                "gradient, so backward would free its graph: pass it as an argument, or detach it"
            )
        seen.add(node)
        waiting += [following for following, _ in node.next_functions]
        if isinstance(node, torch._C._functions.AccumulateGrad):
            yield node.variable
