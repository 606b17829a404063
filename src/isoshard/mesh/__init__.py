"""A mesh arranges a job's ranks along axes. This package also launches the ranks and connects them."""
