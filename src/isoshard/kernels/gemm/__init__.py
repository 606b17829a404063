"""Matrix products: dense, grouped and fp8."""
