"""Optimizers that update each rank's shard of the weights."""
