"""A script that knows nothing of the plugin. Run it both ways, and compare.

    python examples/untouched.py
    ADDPLUG=1 python examples/untouched.py

With no GPU, also set TRITON_INTERPRET=1 ADDPLUG_FORCE=1 for the second.
"""

import time

import torch
from torch import Tensor

device = "cuda" if torch.cuda.is_available() else "cpu"
sales, days, products, runs = (2**21, 4096, 256, 100) if device == "cuda" else (200, 12, 16, 1)


@torch.compile
def running_totals(day: Tensor, amounts: Tensor) -> Tensor:
    return amounts.new_zeros(days, products).index_add(0, day, amounts).cumsum(0)


torch.manual_seed(0)
day = torch.randint(days, (sales,), device=device)
amounts = torch.rand(sales, products, dtype=torch.bfloat16, device=device)
exact = torch.zeros(days, products, device=device).index_add(0, day, amounts.float()).cumsum(0)

error = float((running_totals(day, amounts) - exact).norm() / exact.norm())  # compiles
began = time.perf_counter()
for _ in range(runs):
    totals = running_totals(day, amounts)
totals[0, 0].item()  # waits for the device
print(f"{1e3 * (time.perf_counter() - began) / runs:.2f} ms a call; relative error {error:.0e}")
