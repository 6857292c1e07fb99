"""Multiplies bytes four at a time: bytes by bytes, or rounded floats by integer codes.

In the order of reading:

layout.py       what the kernels are compiled for, with blocks.py for the sizes that they get
rounding.py     activations as bytes, with a scale for each group
staging.py      codes and their scales, from how they lie to how the instruction takes them
kernel.py       the loops round the block product
along_lines.py  in their place, a few rows times `[columns, depth]`
routine.py      plan and launch, with calls.py
"""
