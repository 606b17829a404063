"""Activation recompute is selective or full. The inputs that it keeps may be partitioned and offloaded."""
