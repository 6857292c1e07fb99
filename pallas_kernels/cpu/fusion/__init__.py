"""Elementwise work and sums on CPU, alone or inside another kernel. In the order of reading:

block.py      the loops that sweep one block, with factors.py for the constants that change with a size
sweep.py      a sweep as a kernel of its own
prologues.py  operands that another kernel computes as it loads them
epilogues.py  a sweep over each block that another kernel has finished
fused.py      the routine that puts prologues and an epilogue on a product or a pool
"""
