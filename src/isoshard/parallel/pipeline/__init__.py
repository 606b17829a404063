"""Pipeline parallelism: where the layers lie, and the order of the passes."""
