"""What recompute and balancing gain, and what tensor parallelism sends."""
