"""Speed and memory on one GPU."""
