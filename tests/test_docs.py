import re
import runpy
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize("page", ["use.md", "operators.md"])
def test_the_samples_run(page, tmp_path):
    (sample,) = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert "assert " in sample
    (tmp_path / "sample.py").write_text(sample)
    runpy.run_path(str(tmp_path / "sample.py"))
