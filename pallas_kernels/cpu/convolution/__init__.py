"""Convolution on CPU. Every routine multiplies in `matmul/kernel.py`'s main loop, or in its block product."""
