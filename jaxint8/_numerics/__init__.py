"""The quantization arithmetic and the weight layout, in NumPy or `jax.numpy` alike."""
