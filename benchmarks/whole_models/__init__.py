"""Whole models, end to end. Run `python -m benchmarks.whole_models`.

A model is a function that returns a `Subject`, and a row in `SUBJECTS` in `__main__.py`.
"""
