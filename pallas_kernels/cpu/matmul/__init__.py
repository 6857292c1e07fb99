"""Matmul on CPU, and the main loop that the convolutions share. In the order of reading:

blocking.py      a blueprint laid over the axes
tiling.py        the same with its stages, which stages.py lays out, and its segments along k
schedule.py      what the kernel gets of that: a structure, with sizes that arrive when it runs
kernel.py        the loops round `cpu/block_product.py`, with lists.py for where rows and segments start
loaders.py       packing, with sources.py for plain and quantized operands
prepacking.py    the same once for all programs, of a constant or a shared operand
writers.py       bias, epilogue and store
routine.py       plan and launch, with constraints.py, search.py and cost.py
"""
