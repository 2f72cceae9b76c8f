"""Quantized LSTM and GRU layers, and their adapters for Flax."""
