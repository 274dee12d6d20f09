"""What a plan may know about the device that it plans for."""

import os
import re
from dataclasses import dataclass, field, replace

import torch

from ..report import Refusal
from ..settings import Settings, read_settings
from ..versions import require_triton
from .costs import Costs

DEVICE_TYPES = ("cuda", "npu")  # those that have kernels
WARP = 32
REGISTERS_PER_SM = 2**16
VECTOR_BYTES = 16  # the widest access of one thread
SECTOR_BYTES = 32  # the least that memory moves
LINE_BYTES = 128  # one line of the cache
_PROGRAMS_PER_SM = {(7, 5): 16, (8, 6): 16, (8, 7): 16, (8, 9): 24}  # Other cards hold up to 32.


@dataclass(frozen=True)
class Gpu:
    sm_count: int
    shared_bytes: int  # the most that one program may use
    l2_bytes: int
    capability: tuple[int, int]
    costs: Costs = field(default_factory=Costs)

    @property
    def cached_bytes(self) -> int:
        """The size of the largest table that stays in L2 while other data streams past."""
        return self.l2_bytes * self.costs.cached_percent // 100

    @property
    def has_vector_atomics(self) -> bool:
        """Whether one thread can add four float32 values with one request."""
        return self.capability >= (9, 0)

    @property
    def resident_programs(self) -> int:
        """The most programs that the card holds at once."""
        return self.sm_count * _PROGRAMS_PER_SM.get(self.capability, 32)


H100 = Gpu(132, 227 * 1024, 50 * 2**20, (9, 0))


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
        memory = card.shared_memory_per_block_optin, card.L2_cache_size
        return Gpu(card.multi_processor_count, *memory, (card.major, card.minor))
    if device.type == "cpu" and interpreting():
        return H100  # The interpreter then runs the kernels that a GPU would.
    return Refusal(f"the tensors are on {device.type}, not on an NVIDIA GPU or an Ascend NPU")
