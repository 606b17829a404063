"""Token balancing evens out the ranks' rows."""
