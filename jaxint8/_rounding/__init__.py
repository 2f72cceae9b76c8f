"""Turns a float matrix and the statistics of its input into quantization schemes (`Form`s)."""
