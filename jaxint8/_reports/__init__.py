"""`report` and `compare`: what was quantized, and its effect on size, speed and accuracy."""
