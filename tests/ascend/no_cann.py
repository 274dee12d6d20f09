"""Lets torch_npu's own Python code run with no CANN and no card.

Only its native library, which links to CANN, is replaced. Its tensors therefore hold no data.
"""

import importlib.abc
import importlib.util
import os
import re
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

CARD = SimpleNamespace(
    name="Ascend910B4",
    vector_core_num=48,
    cube_core_num=24,
    multi_processor_count=48,
    L2_cache_size=96 << 20,
    total_memory=32 << 30,
)
_kept = []


class _NativeClass(type):
    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        setattr(cls, name, MagicMock(name=name))
        return getattr(cls, name)


class _NativeModule(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        is_class = name.lstrip("_")[0].isupper()
        members = {"__init__": lambda *args, **kwargs: None}
        made = _NativeClass(name, (), members) if is_class else MagicMock(__name__=name)
        setattr(self, name, made)
        return made


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if re.match(r"(torch_npu\._C|triton\.backends\.ascend)\b", name):
            return importlib.util.spec_from_loader(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _NativeModule(spec.name)

    def exec_module(self, module):
        if module.__name__ == "torch_npu._C":
            _act_as_native_library(module)


def _act_as_native_library(native):
    import torch
    import yaml
    from torch.utils import backend_registration

    torch._C._acc.register_python_privateuseone_hook(backend_registration._DummyPrivateUse1Hook())
    torch._C._acc.register_python_privateuseone_device_guard(
        backend_registration._DummyDeviceGuard()
    )
    answers = {
        "_npu_get_soc_version": 223,
        "_npu_getDeviceCount": 1,
        "_npu_getDevice": 0,
        "_npu_getDeviceProperties": CARD,
        "_npu_isInBadFork": False,
    }
    for name, answer in answers.items():
        setattr(native, name, lambda *args, answer=answer: answer)

    package = Path(sys.modules["torch_npu"].__file__).parent
    listing = (package / "csrc/aten/npu_native_functions_by_codegen.yaml").read_text()
    _kept.append(operators := torch.library.Library("npu", "FRAGMENT"))
    for entry in yaml.load(listing, yaml.CSafeLoader)["custom"]:
        operators.define(entry["func"])
    # Inductor makes a few real tensors as examples, and never reads them.
    _kept.append(aten := torch.library.Library("aten", "IMPL", "PrivateUse1"))
    for name in ("empty.memory_format", "empty_strided"):
        aten.impl(name, lambda size, *strides, dtype=None, **options: hollow(size, dtype))
    aten.impl("_copy_from", lambda source, target, non_blocking=False: target)


def hollow(shape, dtype):
    """A tensor on the NPU that has no memory."""
    import torch

    return torch._C._acc.create_empty_tensor(shape, dtype or torch.float32)


def finish(npu):
    """Adds what the native library would to `torch.npu`, and what triton-ascend would to Triton."""
    import triton

    triton.compiler.compiler.triton_key = lambda: "key"
    triton.compiler.compiler.make_backend = lambda target: SimpleNamespace(hash=lambda: "hash")
    triton.runtime.driver.set_active(MagicMock())
    integers = ("Bool", "Byte", "Char", "Short", "Int", "Long")
    for kind in (*integers, "Half", "BFloat16", "Float", "Double"):
        setattr(npu, f"{kind}Tensor", type(f"{kind}Tensor", (), {}))


def install(folder):
    """`folder` holds a release of torch_npu."""
    sys.path.append(folder)
    sys.meta_path.insert(0, _Finder())
    os.environ["TORCH_WARM_POOL"] = "0"
