"""Replaces parts of a traced program with fused custom calls. Each rule has its own file."""
