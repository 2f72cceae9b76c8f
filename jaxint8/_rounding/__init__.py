"""Turns a float matrix and the statistics of its input into INT8 forms."""
