"""These modules compute dense, grouped and fp8 matrix products."""
