"""Attention kernels, each of which computes one block of queries and keys."""
