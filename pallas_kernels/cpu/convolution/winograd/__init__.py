"""Winograd's minimal filtering for 3x3 windows at stride 1.

On tiles of m x m outputs, `y = A' [(B' x B) * (G w G')] A`, with (m + 2)^2 products where a direct
convolution takes 9 m^2. The form is linear in each of x, w and y, so every pass takes two of them to the
points, multiplies there, and brings the third back.

`kernel.py` does all that in one kernel, which `layout.py` cuts into blocks and `routine.py` plans. `apart.py`
goes through memory, for the problems and blueprints that the one kernel does not take.
"""
