"""Every name of torch's and Triton's that our source relies on, so that an upgrade fails here.

The names are read from the source, which is not imported: that might fail at the first of them.
"""

import ast
import functools
import importlib
import inspect
import re
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

import pytest

SOURCES = {
    path: ast.parse(path.read_text())
    for path in Path(find_spec("inductor_addplug").origin).parent.rglob("*.py")
}
# Inductor's objects that exist only while it compiles, and their classes. None: not checked.
STAND_INS = {
    "torch._inductor.virtualized.V.graph.sizevars": "torch._inductor.sizevars.SizeVarAllocator",
    "torch._inductor.virtualized.V.graph.scheduler": "torch._inductor.scheduler.Scheduler",
    "torch._inductor.virtualized.V.graph": "torch._inductor.graph.GraphLowering",
    "torch._inductor.virtualized.V.kernel": None,
    "torch._inductor.virtualized.ops": "torch._inductor.ops_handler.OpsHandler",
    "torch.ops.addplug": None,
    "torch.npu": None,  # from torch_npu
}
MISSING = object()


def imported(tree):
    """The dotted name behind each name that the module takes from torch or Triton."""
    names = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.split(".")[0]
                names[alias.asname or top] = alias.name if alias.asname else top
                names[alias.name] = alias.name
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
    return {name: full for name, full in names.items() if re.match(r"(torch|triton)\b", full)}


def dotted(node, names):
    if isinstance(node, ast.Attribute):
        return (owner := dotted(node.value, names)) and f"{owner}.{node.attr}"
    return names.get(node.id) if isinstance(node, ast.Name) else None


def relied_on():
    """Imports, their attributes, and the members that we override, each with its file."""
    found, classes, bases, used_by_us = {}, [], {}, set()
    for path, tree in SOURCES.items():
        names = imported(tree)
        found |= dict.fromkeys(names.values(), path.name)
        for node in ast.walk(tree):
            if name := dotted(node, names):
                found[name] = path.name
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) != "super()":
                used_by_us.add(node.attr)
            elif isinstance(node, ast.ClassDef) and node.bases:
                classes.append((node, path.name))
                bases[node.name] = dotted(node.bases[0], names) or ast.unparse(node.bases[0])
    for node, file in classes:
        base = bases[node.name]
        while base in bases:
            base = bases[base]
        if base.startswith("torch.") and not base.endswith("Handler"):  # these forward any name
            found |= {f"{base}.{member}": file for member in overridden(node, used_by_us)}
    return found


def overridden(definition, used_by_us):
    """A member that we never use is there for the base class to use."""
    members = {node.name for node in definition.body if isinstance(node, ast.FunctionDef)}
    members |= {node.targets[0].id for node in definition.body if isinstance(node, ast.Assign)}
    return members - used_by_us | set(re.findall(r"super\(\)\.(\w+)", ast.unparse(definition)))


@functools.cache
def assigned_attributes(cls):
    sources = (inspect.getsource(c) for c in cls.__mro__ if c.__module__.startswith("torch._"))
    return set(re.findall(r"self\.(\w+)(?::[^=\n]+)? =", "".join(sources)))


def has_module(package, name):
    paths = vars(package).get("__path__") if inspect.ismodule(package) else None
    return bool(paths and PathFinder.find_spec(name, paths))


def exists(name):
    for prefix, stand_in in STAND_INS.items():
        if name.startswith(f"{prefix}.") or (name == prefix and not stand_in):
            return not stand_in or exists(stand_in + name.removeprefix(prefix))
    first, *rest = name.split(".")
    owner = importlib.import_module(first)
    for part in rest:
        if has_module(owner, part):
            module = importlib.import_module(f"{owner.__name__}.{part}")
            # A package may have a function of the same name.
            if part == rest[-1] or hasattr(module, rest[rest.index(part) + 1]):
                owner = module
                continue
        if inspect.isclass(owner) and not hasattr(owner, part):
            return part in assigned_attributes(owner)
        owner = getattr(owner, part, MISSING)
        if owner is MISSING or isinstance(owner, property):
            break
    return owner is not MISSING


def test_every_name_exists():
    names = relied_on()
    assert all(any(kind in name for name in names) for kind in ("TritonKernel.", "V.graph."))
    gone = [f"{name} (in {file})" for name, file in sorted(names.items()) if not exists(name)]
    assert not gone, "\n".join(["this torch or Triton lacks:", *gone])


@pytest.mark.parametrize(
    "name",
    [
        "torch._inductor.renamed",
        "torch._inductor.ir.Renamed",
        "torch._inductor.codegen.triton.TritonKernel.renamed",
        "torch._inductor.virtualized.V.graph.renamed",
        "torch._inductor.virtualized.ops.renamed",
    ],
)
def test_a_name_that_is_gone_is_noticed(name):
    assert not exists(name)
