"""Runnable examples and the models they use."""
