"""Measures a whole model, and searches for forms that keep it within its limit."""
