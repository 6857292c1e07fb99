"""All that depends on JAX's private parts, or on its version, by job. `private.py` imports those parts."""
