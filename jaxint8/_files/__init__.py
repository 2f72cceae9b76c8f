"""Checked, atomic safetensors files."""
