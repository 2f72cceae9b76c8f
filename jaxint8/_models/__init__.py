"""Whole linen and NNX models, behind one interface."""
