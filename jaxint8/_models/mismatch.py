"""Defines the exception that `load` turns into its refusal of a file for another model."""


class Mismatch(Exception):
    """A model differs from the one in a file. The message says how."""
