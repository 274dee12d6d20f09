import os
import tempfile

import pytest
import torch

# Triton reads this when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
for name in [name for name in os.environ if name.startswith("ADDPLUG")]:
    del os.environ[name]
_cache = tempfile.TemporaryDirectory(prefix="addplug-tests-")
os.environ["TORCHINDUCTOR_CACHE_DIR"] = _cache.name
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
torch.set_num_threads(1)

pytest.register_assert_rewrite("support.harness")


def pytest_sessionstart():
    from support import fast_interpreter

    if not torch.cuda.is_available():
        fast_interpreter.install()


@pytest.fixture(autouse=True)
def fresh_state(request, monkeypatch):
    from inductor_addplug import backend

    # A dynamic graph that another test has cached would have been planned for that test's sizes.
    key = backend._cache_key
    monkeypatch.setattr(backend, "_cache_key", lambda *a: key(*a) and key(*a) + request.node.nodeid)
    torch.manual_seed(0)
    torch.compiler.reset()
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
