"""Keras models. Keras is optional, so this package is imported only when one is passed."""
