"""Rewrites a loop while a program is read for fusion. In the order of reading:

body.py         a scan's body as one list of equations, and which of those each turn has to compute
fission.py      the work that moves before or after the loop, where it is done for all the turns at once
rows.py         the rest as one kernel, if the rows of a batch never meet in it
indexing.py     or else as a loop that reads and writes its stacks in place
scanning.py     the choice among those, as a jaxpr
conditional.py  a `while_loop` as one kernel

Before all that:

residuals.py    what a backward loop computes again in place of reading it
constants.py    broadcasts, which go back into the body
counting.py     the stacks that a `fori_loop` indexes by hand
"""
