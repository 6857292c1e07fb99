"""Trains a plain JAX ResNet-18 under `ck.jit` and `jax.jit`. docs/trainer.md describes its data."""
