"""The step, the sharded state, the optimizer and the run."""
