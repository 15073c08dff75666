"""The scatters, bound to torch."""
