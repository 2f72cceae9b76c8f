"""The `quantize` entry point, and the record and warnings that it produces."""
