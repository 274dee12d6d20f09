"""ATen's operators that are scatters under another name, spelt out so that the family takes them.

Each `take_*` replaces its node and returns the new nodes, or else returns a `Refusal`.
"""

from .grid_sample import take_grid_sample

__all__ = ["take_grid_sample"]
