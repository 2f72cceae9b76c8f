"""Collects statistics of what each product is fed."""
