"""The losses, bound to torch."""
