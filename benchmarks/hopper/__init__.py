"""The checks of the Hopper kernels that lie outside the test suite. They need only JAX, NumPy and absl."""
