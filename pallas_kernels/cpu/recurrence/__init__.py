"""Runs a whole loop as one kernel, each thread on its own rows. In the order of reading:

schedule.py  the body as sweeps, products and reductions, and where each value lies
kernel.py    the kernel
routine.py   its blocks, its cost and its launch
"""
