"""Matmul, convolution and pooling as Mosaic GPU kernels for the H100 and H200, and how they are planned."""

from pallas_kernels.hopper.planning import launch, plan, routine, unsupported

__all__ = ["launch", "plan", "routine", "unsupported"]
