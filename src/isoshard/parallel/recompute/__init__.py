"""Activation recompute: selective or full, partitioned and offloaded."""
