"""The engine room of `cubek_jax`: problems, plans, Pallas kernels and their CPU compiler. Not public."""
