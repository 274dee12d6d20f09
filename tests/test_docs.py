import re
import runpy
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"


def samples(page, *marks):
    """Each is named after the heading above it."""
    for section in re.split(r"^##+ ", (DOCS / page).read_text(), flags=re.M):
        heading = section.partition("\n")[0].lstrip("# ")
        for sample in re.findall(r"```python\n(.*?)```", section, re.DOTALL):
            yield pytest.param(sample, id=f"{page}: {heading}", marks=marks)


@pytest.mark.parametrize("sample", [*samples("use.md"), *samples("operators.md")])
def test_the_samples_run(sample, tmp_path):
    assert "assert " in sample
    (tmp_path / "sample.py").write_text(sample)
    runpy.run_path(str(tmp_path / "sample.py"))
