"""Finds the weights that belong to no known module in the traced program, and replaces them."""
