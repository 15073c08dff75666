"""A language model's head fused with its loss, for JAX."""
