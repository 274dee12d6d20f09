"""Operators that scatter or scan inside ATen, and how each can be spelt so that we take it."""

_DECLINED = "The table above says why. The option addplug.force takes what is left only for speed."
_POOLING = "Find the winners without a gradient and gather them; we take the backward of gather."
_HISTOGRAM = "Work out each value's bin, and index_add ones into zeros."
SPARSE = (
    "Sparse tensors run in eager. For a product, keep the indices and values as dense tensors: "
    "zeros.index_add(0, row, x[column] * value[:, None])."
)

ADVICE = {
    "grid_sampler_2d_backward": _DECLINED,
    "grid_sampler_3d_backward": _DECLINED,
    "cudnn_grid_sampler_backward": _DECLINED,
    "segment_reduce": _DECLINED,
    "_segment_reduce_backward": _DECLINED,
    "histc": _DECLINED,
    "histogram": _HISTOGRAM,
    "bincount": (
        "Its size depends on data. Choose the number of bins yourself, and index_add ones or "
        "weights into zeros."
    ),
    "put": "To accumulate, use index_add on the flattened tensor; for take, use index_select.",
    "repeat_interleave": "Pass output_size, or make the index outside the compiled function.",
    "_adaptive_avg_pool2d_backward": _DECLINED,
    "_adaptive_avg_pool3d_backward": _DECLINED,
    "adaptive_max_pool2d_backward": _POOLING,
    "adaptive_max_pool3d_backward": _POOLING,
    "fractional_max_pool2d_backward": _POOLING,
    "fractional_max_pool3d_backward": _POOLING,
    "_embedding_bag_per_sample_weights_backward": (
        "Use embedding, multiply by the weights, and index_add the rows into their bags."
    ),
    "_sparse_coo_tensor_with_dims_and_tensors": (
        "If it is an embedding's gradient, sparse=False gives a dense one, which we take."
    ),
}
