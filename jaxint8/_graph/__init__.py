"""Reads and rewrites traced programs, on public JAX alone."""
