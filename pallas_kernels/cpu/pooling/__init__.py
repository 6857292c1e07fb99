"""Pooling on CPU: `pool.py` gathers any window, `running.py` scans large ones, and `unpool.py` scatters."""
