"""Rewrites a `scan` while a program is read for fusion. In the order of reading:

body.py      its body as one list of equations, and which of those each turn has to compute
fission.py   the work that moves before or after the loop, where it is done for all the turns at once
rows.py      the rest as one kernel, if the rows of a batch never meet in it
indexing.py  or else as a loop that reads and writes its stacks in place
scanning.py  the choice among those, as a jaxpr
residuals.py before all that, what a backward loop computes again in place of reading it
"""
