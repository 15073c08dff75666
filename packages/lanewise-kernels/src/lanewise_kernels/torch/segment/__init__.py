"""The segment reductions, bound to torch."""
