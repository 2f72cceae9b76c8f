"""Runs a model on batches, with some of its layers replaced or watched."""
