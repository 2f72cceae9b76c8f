"""Observers, which choose a static range from a stream of values."""
