"""From ATen nodes to records that the GPU and the NPU both read. Nothing here knows a device."""
