"""Weights, gradients and master weights, sharded over their holders as in ZeRO."""
