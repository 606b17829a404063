"""``python -m benchmarks`` times isoshard beside its peers on CPUs, and ``-m benchmarks.gpu`` on a GPU."""
