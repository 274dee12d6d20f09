"""What a plan may know about the device that it plans for."""

import os
import re
from dataclasses import dataclass, replace

import torch

from ..report import Refusal
from ..settings import Settings, read_settings
from ..versions import require_triton

DEVICE_TYPES = ("cuda", "npu")  # those that have kernels
WARP = 32
VECTOR_BYTES = 16  # the widest access of one thread
SECTOR_BYTES = 32  # the least that memory moves


@dataclass(frozen=True)
class Gpu:
    sm_count: int
    shared_bytes: int  # the most that one program may use
    deterministic: bool = False


@dataclass(frozen=True)
class Ascend:
    models: str  # a pattern for the names that the driver gives to chips of this generation
    cores: int  # vector cores: the fewest of any model, until the driver has been asked
    buffer_bytes: int  # of one core's Unified Buffer


ASCENDS = {
    "ascend-a2": Ascend("Ascend910B[1-4]", 40, 192 * 1024),
    "ascend-a3": Ascend("Ascend910_93", 40, 192 * 1024),
    "ascend-a5": Ascend("Ascend910_95|Ascend950", 56, 248 * 1024),
}


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def target_of(device: torch.device, settings: Settings | None = None) -> Gpu | Ascend | Refusal:
    named = (settings or read_settings({})).target
    if device.type == "npu":
        return _ascend_of(device, named)
    target = _gpu_of(device)
    return ASCENDS[named] if named and isinstance(target, Gpu) else target


def _ascend_of(device: torch.device, named: str | None) -> Ascend | Refusal:
    card = torch.npu.get_device_properties(device)
    for name, chip in ASCENDS.items():
        if name == named or (not named and re.match(chip.models, card.name)):
            return replace(chip, cores=card.vector_core_num)
    return Refusal(f"{card.name} is not an Ascend A2, A3 or A5")


def _gpu_of(device: torch.device) -> Gpu | Refusal:
    if device.type == "cuda" and torch.version.hip is not None:
        return Refusal("the tensors are on an AMD GPU, and ROCm is not supported")
    if device.type == "cuda":
        require_triton()
        card = torch.cuda.get_device_properties(device)
        sm_count, shared_bytes = card.multi_processor_count, card.shared_memory_per_block_optin
    elif device.type == "cpu" and interpreting():
        # Planning as for an H100 makes the interpreter run the kernels that a GPU would.
        sm_count, shared_bytes = 132, 227 * 1024
    else:
        return Refusal(f"the tensors are on {device.type}, not on an NVIDIA GPU or an Ascend NPU")
    return Gpu(sm_count, shared_bytes, must_repeat())


def must_repeat() -> bool:
    """Whether the user has asked for repeatable bits, by torch's switch or by Inductor's."""
    from torch._inductor import config

    switches = config.deterministic, is_batch_invariant()
    return torch.are_deterministic_algorithms_enabled() or any(switches)


def is_batch_invariant() -> bool:
    from torch._inductor import config

    return bool(getattr(config, "batch_invariant", False))  # older releases lack the option
