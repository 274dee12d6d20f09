"""What a plan may know about the device that it plans for."""

import os
from dataclasses import dataclass

import torch

from .report import Refusal

WARP = 32
VECTOR_BYTES = 16  # the widest access of one thread


@dataclass(frozen=True)
class Target:
    cores: int
    shared_bytes: int  # the most that one program may use
    deterministic: bool = False


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def target_of(device: torch.device) -> Target | Refusal:
    deterministic = torch.are_deterministic_algorithms_enabled()
    if device.type == "cuda" and torch.version.hip is None:
        card = torch.cuda.get_device_properties(device)
        return Target(card.multi_processor_count, card.shared_memory_per_block_optin, deterministic)
    if device.type == "cpu" and interpreting():
        # Planning as for an H100 makes the interpreter run the kernels that a GPU would.
        return Target(132, 227 * 1024, deterministic)
    return Refusal(f"the tensors are on {device.type}, not on an NVIDIA GPU")
