"""Benchmark binaries. Run one with `python -m benchmarks.<name>`; `--help` lists its flags."""
