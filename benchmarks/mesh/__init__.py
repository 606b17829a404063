"""Collectives, and one rank of a large job by itself."""
