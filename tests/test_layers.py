"""Imports run one way, from each layer to those below it."""

import ast
import re
from importlib.util import find_spec, resolve_name
from pathlib import Path

PACKAGE = Path(find_spec("inductor_addplug").origin).parent
# From the lowest up. The members of one layer do not import one another.
LAYERS = [
    "versions settings report",
    "hardware graph",
    "monoids",
    "library",
    "traced_scan",
    "workarounds sites",
    "passes",
    "inductor",
    "add scan scatter npu",
    "lowerings",
    "survey",
    "npu_backend",
    "hooks",
    "backend",
    "inspection comparison default_backend ops",
    "selfcheck autoload entry_point",
    "npu_first __init__ __main__",
]
LEVELS = {name: level for level, layer in enumerate(LAYERS) for name in layer.split()}


def imports(path):
    """The dotted name of all that the file imports, in any function."""
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def edges():
    """The top-level part of the package that imports, its file, and the imported name."""
    for path in PACKAGE.rglob("*.py"):
        file = path.relative_to(PACKAGE)
        yield from ((file.parts[0].removesuffix(".py"), str(file), name) for name in imports(path))


def test_imports_point_down():
    ours = [(part, file, name.split(".")[1]) for part, file, name in edges() if "_addplug." in name]
    assert {part for part, *_ in ours} >= {"hooks", "scatter", "npu"}
    upward = [
        (file, other)
        for part, file, other in ours
        if other != part and other in LEVELS and LEVELS[other] >= LEVELS[part]
    ]
    assert not upward


def test_every_part_has_a_layer():
    assert {part for part, *_ in edges()} == set(LEVELS)


def test_what_knows_no_device_imports_no_compiler():
    def is_pure(file):
        return re.match(r"monoids|sites/|(add|scan|scatter|scatter/sort)/(plan|tiling)", file)

    compilers = r"torch\._inductor|triton|inductor_addplug\.inductor"
    assert not [edge for edge in edges() if is_pure(edge[1]) and re.match(compilers, edge[2])]


def test_the_npu_does_not_build_on_inductors_lowering():
    used = {name for part, _, name in edges() if part == "npu"}
    assert used and not [name for name in used if name.startswith("inductor_addplug.inductor")]
