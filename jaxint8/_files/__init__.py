"""Reads and writes safetensors files, with checked contents and atomic replacement."""
