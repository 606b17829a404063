"""Whole runs: train, eval, verify, plan, bench and export."""
