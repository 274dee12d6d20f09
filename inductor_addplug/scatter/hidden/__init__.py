"""ATen's operators that are scatters under another name, spelt out so that the family takes them.

Each `take_*` replaces its node, or else returns a `Refusal`.
"""

from .grid_sample import take_grid_sample
from .histograms import take_bincount, take_histc
from .interpolation import differentiate_by_gathers, interpolate_backward
from .resampling import take_interpolate_backward, take_pooling_backward
from .segments import forget_summed_data, take_segment_backward, take_segment_reduce

__all__ = [
    "differentiate_by_gathers",
    "forget_summed_data",
    "interpolate_backward",
    "take_bincount",
    "take_grid_sample",
    "take_histc",
    "take_interpolate_backward",
    "take_pooling_backward",
    "take_segment_backward",
    "take_segment_reduce",
]
