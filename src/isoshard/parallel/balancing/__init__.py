"""Token balancing, which evens out the ranks' rows."""
