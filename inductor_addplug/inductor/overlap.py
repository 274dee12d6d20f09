"""Reordering the inlined statements of a loop, in which each name is set once."""

import ast
from collections import defaultdict
from collections.abc import Iterable


def split_invariants(code: str, changing: Iterable[str]) -> tuple[str, str]:
    """The statements that need none of the changing names, and the others.

    Triton moves arithmetic out of a loop by itself, but no load past a barrier.
    """
    changing, invariant, repeated = set(changing), [], []
    for statement in ast.parse(code).body:
        names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
        if any(name.id in changing for name in names):
            changing.update(name.id for name in names if isinstance(name.ctx, ast.Store))
            repeated.append(ast.unparse(statement))
        else:
            invariant.append(ast.unparse(statement))
    return "\n".join(invariant), "\n".join(repeated)


def split_first_loads(code: str) -> tuple[str, str]:
    """What issues the loads that wait for no other load, and what computes all else from those."""
    first, rest, waiting = [], [], set[str]()
    for statement in ast.parse(code).body:
        names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
        targets, text = (
            [n.id for n in names if isinstance(n.ctx, ast.Store)],
            ast.unparse(statement),
        )
        loads = (ast.unparse(node) for node in ast.walk(statement) if isinstance(node, ast.Call))
        load = min((call for call in loads if call.startswith("tl.load(")), key=len, default=None)
        waits = any(name.id in waiting for name in names)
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
    for statement in ast.parse(code).body:
        names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
        level, text = (
            max((ready.get(name.id, 0) for name in names), default=0),
            ast.unparse(statement),
        )
        levels[level].append(text)
        targets = (name.id for name in names if isinstance(name.ctx, ast.Store))
        ready |= dict.fromkeys(targets, level + ("tl.load(" in text))
    lines = []
    for _, texts in sorted(levels.items()):
        lines += [*texts, *["tl.debug_barrier()"] * any("tl.load(" in text for text in texts)]
    return lines
