"""Reductions over segments, for JAX."""
