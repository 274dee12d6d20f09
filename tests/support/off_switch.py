"""For `test_off_switch.py`: prints the CUDA code of one model, as each set-up generates it."""

import json
import re
import sys
from unittest.mock import patch

import torch

from support import offline
from support.gpu_code_cases import INDEX, meta


def model(x, source, destination):
    messages = x[source].cumsum(1) + 1
    return (x.index_add(0, destination, messages) + x.sum(0)).relu()


def code(options=None):
    edges = meta(2**20, dtype=INDEX)
    text = offline.generate(model, (meta(2**16, 64), edges, edges.clone()), options=options)
    return re.sub(r"# AOT ID: .*", "", text)  # It counts the process's compilations.


if __name__ == "__main__":
    offline.pretend(offline.H100)
    with offline.without_the_plugin():
        found = {"stock": code()}
    found |= {"plugin": code(), "disabled": code({"addplug.disable": "all"})}
    with patch.object(torch.version, "hip", "7.0"):
        found["rocm"] = code()
        with offline.without_the_plugin():
            found["stock_on_rocm"] = code()
    json.dump(found, sys.stdout)
