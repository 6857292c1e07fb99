"""Multiplies floats by integer codes in int32, after rounding the floats to bytes. In the order of reading:

layout.py       what the kernels are compiled for, and the blocks of a problem
rounding.py     activations as bytes, with a scale for each group
staging.py      codes and their scales, from how they lie to how the instruction takes them
kernel.py       the loops round the block product
along_lines.py  in their place, a few rows times `[columns, depth]`
routine.py      plan, calls and launch
"""
