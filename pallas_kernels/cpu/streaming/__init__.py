"""Multiplies a few rows by a matrix of integer codes, at the speed of memory. In the order of reading:

layout.py   the problem as rows times a stored matrix, and its blocks
matrix.py   how a kernel reads that matrix
kernels.py  the kernel, for each way that the matrix may lie
routine.py  plan, call and launch
"""
