"""The definitions of the kernels, in JAX alone."""
