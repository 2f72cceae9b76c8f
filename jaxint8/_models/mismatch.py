"""What `load` turns into its refusal of a file that is for another model."""


class Mismatch(Exception):
    """How a model differs from a file's."""
