"""Matmul, convolution and pooling as Pallas kernels for CPUs, and how their blueprints are chosen."""

from pallas_kernels.cpu.planning import launch, plan, unsupported

__all__ = ["launch", "plan", "unsupported"]
