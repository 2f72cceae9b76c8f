"""Calibration: collects statistics of each product's input."""
