"""Each attention kernel computes one block of queries and keys."""
