"""What torch loads at the first `torch.compile(backend="addplug")`, before anything is traced."""

from .backend import addplug, load_compiler

__all__ = ["addplug"]

load_compiler({})  # a backend is told its options only with its first graph
