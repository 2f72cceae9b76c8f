"""Weights that no module claims, found and replaced in the traced program."""
