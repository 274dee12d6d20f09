"""Reordering the inlined statements of a loop, in which each name is set once."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple


class _Statement(NamedTuple):
    text: str
    names: set[str]  # all that it reads or sets
    targets: list[str]
    load: str | None  # the text of its innermost load


def _statements(code: str) -> Iterator[_Statement]:
    for statement in ast.parse(code).body:
        nodes = list(ast.walk(statement))
        names = [node for node in nodes if isinstance(node, ast.Name)]
        calls = (ast.unparse(node) for node in nodes if isinstance(node, ast.Call))
        yield _Statement(
            ast.unparse(statement),
            {name.id for name in names},
            [name.id for name in names if isinstance(name.ctx, ast.Store)],
            min((call for call in calls if call.startswith("tl.load(")), key=len, default=None),
        )


def split_invariants(code: str, changing: Iterable[str]) -> tuple[str, str]:
    """The statements that need none of the changing names, and the others.

    Triton moves arithmetic out of a loop by itself, but no load past a barrier.
    """
    changing, invariant, repeated = set(changing), [], []
    for text, names, targets, _ in _statements(code):
        if names & changing:
            changing.update(targets)
            repeated.append(text)
        else:
            invariant.append(text)
    return "\n".join(invariant), "\n".join(repeated)


def split_first_loads(code: str) -> tuple[str, str]:
    """What issues the loads that wait for no other load, and what computes all else from those."""
    first, rest, waiting = [], [], set[str]()
    for text, names, targets, load in _statements(code):
        waits = names & waiting
        if not waits and load:  # Even a cast would wait for it, so that goes to the rest.
            first.append(f"{targets[0]}_ahead = {load}")
            text = text.replace(load, f"{targets[0]}_ahead")
        elif not waits:
            first.append(text)
        if waits or load:
            waiting.update(targets)
        rest.append(text)
    return "\n".join(first), "\n".join(rest)


def overlap_loads(code: str) -> list[str]:
    """The statements by how many loads they wait for, one after another.

    A barrier ends each level. The assembler would otherwise save registers by finishing one chain
    of loads before it starts the next.
    """
    ready: dict[str, int] = {}
    levels: dict[int, list[str]] = defaultdict(list)
    for text, names, targets, load in _statements(code):
        level = max((ready.get(name, 0) for name in names), default=0)
        levels[level].append(text)
        ready |= dict.fromkeys(targets, level + bool(load))
    lines = []
    for _, texts in sorted(levels.items()):
        lines += [*texts, *["tl.debug_barrier()"] * any("tl.load(" in text for text in texts)]
    return lines
