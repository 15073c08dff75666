"""The losses for JAX: the public functions, their primitives, and the ``lax`` kernels."""
