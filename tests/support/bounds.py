"""A memory checker for the interpreter: each access must lie inside one of the kernel's tensors."""

import contextlib
from unittest.mock import patch

import numpy as np
import torch
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

from inductor_addplug.workarounds import interpreter

# Where each method takes its pointers and its mask.
ACCESSES = {
    "create_masked_load": (0, 1),
    "create_masked_store": (0, 2),
    "create_atomic_rmw": (1, 3),
}


@contextlib.contextmanager
def checked_accesses():
    if torch.cuda.is_available():
        yield
        return
    interpreter.install()
    launch, extents = GridExecutor.__call__, []

    def note_extents(executor, *args, **kwargs):
        storages = [arg.untyped_storage() for arg in args if torch.is_tensor(arg)]
        extents[:] = [(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages]
        return launch(executor, *args, **kwargs)

    def checked(access, pointers, mask):
        def run(builder, *args, **kwargs):
            addresses = args[pointers].data
            live = addresses[np.broadcast_to(args[mask].data, addresses.shape).astype(bool)]
            if live.size:
                low, high = int(live.min()), int(live.max())
                assert any(a <= low and high < b for a, b in extents), "access out of bounds"
            return access(builder, *args, **kwargs)

        return run

    methods = {n: checked(getattr(InterpreterBuilder, n), *at) for n, at in ACCESSES.items()}
    with (
        patch.object(GridExecutor, "__call__", note_extents),
        patch.multiple(InterpreterBuilder, **methods),
    ):
        yield
