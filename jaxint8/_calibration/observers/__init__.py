"""Ways to choose a static range from a stream of values."""
