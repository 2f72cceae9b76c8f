"""Watching a model run, and deciding how each product is quantized."""
