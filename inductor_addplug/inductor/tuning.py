"""Compiling and timing a kernel's configs. Generated kernels import this."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from ..workarounds.lane_overflow import Guarded

_RUNS = 5
_HOST_LEAD_CYCLES = 1_000_000


class Tuner(Guarded):
    def _precompile_worker(self) -> None:
        """Stock compiles configs in turn. It then finds them cached, or meets their errors."""
        with ThreadPoolExecutor() as threads:
            for config in self.configs or ():
                meta = self._create_compile_meta(config)
                threads.submit(self._create_compile_options, config, meta)  # which compiles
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
        evictor_bytes = min(cache_bytes, self._uncopied_bytes(args))
        evictor = torch.empty(evictor_bytes // 4, dtype=torch.float32, device=stream.device)
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_RUNS)]
        for start, end in events:
            own_args, own_kwargs = self.maybe_clone_args((), *args, **kwargs)
            self.reset_to_zero_args(*args, **kwargs)
            evictor.sum()
            torch.cuda._sleep(_HOST_LEAD_CYCLES)
            start.record()
            launcher(*own_args, **own_kwargs, stream=stream.cuda_stream)
            end.record()
            del own_args, own_kwargs  # one copy at a time
        stream.synchronize()
        return float(min(start.elapsed_time(end) for start, end in events))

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
