"""Compiling and timing a kernel's configs. Generated kernels import this."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch._C import _len_torch_dispatch_stack
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.autograd import profiler

from ..hardware.binaries import compile_binary
from ..hardware.timing import is_near_bandwidth, time_calls
from ..workarounds import lane_overflow

STOCK_KERNEL = "triton_poi_stock_candidate"
_RUNS = 5
_HOST_LEAD_MS = 0.5
_CLEARLY_FASTER = 0.98  # Closer times than this are noise.


class Choices(NamedTuple):
    """The kernels among which the sizes of a call choose. Other numbers than theirs run none."""

    chooser: str  # the text of a function from a call's arguments to a number
    own: int | None  # the number of the kernel that holds this record
    sources: dict[int, tuple[str, str]]  # the names and modules of the others


class StockCandidate(NamedTuple):
    """Stock's kernel for the same work. The functions are texts, and take our call's arguments."""

    source: str
    arguments: str  # It gives those of stock's call.
    moved_bytes: str

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return _loaded(STOCK_KERNEL, self.source).run(*_function(self.arguments)(*args), **kwargs)


class Tuner(CachingAutotuner):
    _settled: Any = None  # the launcher, once it is chosen and saved
    _runs_stock: bool | None = None  # The first call finds out.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        choices = self.inductor_meta.pop("choices", None)
        self._choices = choices and Choices(*choices)
        stock = self.inductor_meta.pop("stock", None)
        self._stock = stock and StockCandidate(*stock)

    def precompile(self, *args: Any, **kwargs: Any) -> None:
        if not self._choices or self._choices.own is not None:
            super().precompile(*args, **kwargs)

    def run(self, *args: Any, stream: Any, **kwargs: Any) -> Any:
        if choices := self._choices:
            choice = _function(choices.chooser)(*args)
            if choice != choices.own:
                other = choices.sources.get(choice)
                return other and _loaded(*other).run(*args, stream=stream, **kwargs)
        if self._stock and self._runs_stock is None:
            self._runs_stock = self.is_slower_than_stock(args)
        if self._runs_stock:
            return self._stock.run(*args, stream=stream, **kwargs)
        # Stock's dispatch costs a quarter of a launch. Only those who watch launches need it.
        is_watched = profiler._is_profiler_enabled or _len_torch_dispatch_stack()
        if self._settled is not None and not is_watched and not kwargs:
            return self._settled(*args, stream=stream)
        if self._settled is not None:  # A later graph with the same kernel restores all configs.
            self.launchers = [self._settled]
        result = super().run(*args, stream=stream, **kwargs)
        is_dumped = self.dump_launch_params or self.dump_launch_tensors
        # Newer releases have a short cut of their own.
        if len(self.launchers) == 1 and not is_dumped and not hasattr(self, "_cached_launcher"):
            self._settled = self.launchers[0]
        return result

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_settled": None, "_runs_stock": None}

    def is_slower_than_stock(self, args: Sequence[Any]) -> bool:
        """Stock's kernel is compiled only if the card's memory would allow a faster one."""
        if self.triton_interpret:
            return False
        if not self.launchers:
            self.precompile()
        if len(self.launchers) > 1:
            self.autotune_to_one_config(*args)
        ours = self.bench(self.launchers[0], *args)
        if is_near_bandwidth(1e3 * ours, _function(self._stock.moved_bytes)(*args)):
            return False
        return self.bench(self._stock.run, *args) < _CLEARLY_FASTER * ours

    def _create_compile_options(self, config: Any, meta: dict[str, Any]) -> dict[str, Any]:
        options = super()._create_compile_options(config, meta)
        options["maxnreg"] = self.inductor_meta["most_registers"]
        return lane_overflow.corrected(self.fn, meta, options)

    def _precompile_worker(self) -> None:
        """Stock compiles configs in turn. It then finds them cached, or meets their errors."""

        def compile_ahead(config: Any, meta: dict[str, Any]) -> None:
            compile_binary(self.fn, meta, self._create_compile_options(config, meta))

        with ThreadPoolExecutor() as threads:
            for config in self.configs or ():
                threads.submit(compile_ahead, config, self._create_compile_meta(config))
        super()._precompile_worker()

    def save_first_config(self) -> None:
        """Hands a binary to the C++ wrapper without launching it."""
        if not self.launchers:
            self.precompile()
        self.save_gpu_kernel(None, self.launchers[0])

    def bench(self, launcher: Any, *args: Any, with_profiler: bool = False, **kwargs: Any) -> float:
        """Stock's timer counts the host's launch time, which drowns kernels under 100 µs."""
        stream = torch.cuda.current_stream()
        cache_bytes = torch.cuda.get_device_properties(stream.device).L2_cache_size

        def prepare() -> Callable[[], Any]:
            own_args, own_kwargs = self.maybe_clone_args((), *args, **kwargs)
            self.reset_to_zero_args(*args, **kwargs)
            return functools.partial(launcher, *own_args, **own_kwargs, stream=stream.cuda_stream)

        evictor_bytes = min(cache_bytes, self._uncopied_bytes(args))
        return min(time_calls(prepare, _RUNS, _HOST_LEAD_MS, evictor_bytes)) / 1e3

    def _uncopied_bytes(self, args: Sequence[Any]) -> int:
        """What tuning may take beside its copies, and still no more than double the call."""
        storages = {
            arg.untyped_storage().data_ptr(): arg.untyped_storage().nbytes()
            for arg in args
            if isinstance(arg, torch.Tensor)
        }
        for name, arg in zip(self.fn.arg_names, args, strict=False):
            if name in self.mutated_arg_names:
                storages.pop(arg.untyped_storage().data_ptr(), None)
        return sum(storages.values())


_function = functools.cache(eval)


@functools.cache
def _loaded(name: str, source: str) -> Any:
    """A kernel that may never be needed is compiled by the first call that needs it."""
    return getattr(PyCodeCache.load(source), name)
