from pathlib import Path

import pytest
from support.harness import python

pytestmark = pytest.mark.slow


def test_two_ranks_that_share_a_cache_train_as_one_process(tmp_path):
    done = python(
        *("-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"),
        str(Path(__file__).parent / "support/two_ranks.py"),
        GLOO_SOCKET_IFNAME="lo",
        TORCHINDUCTOR_CACHE_DIR=str(tmp_path),
    )
    assert done.returncode == 0, done.stderr[-6000:]
    assert [done.stdout.count(f"with_{kind} matches") for kind in ("ddp", "fsdp2")] == [2, 2]
