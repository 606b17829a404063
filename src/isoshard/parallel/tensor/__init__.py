"""Tensor parallelism, on a line (Megatron) or a grid (Optimus), and the layers that work on both."""
