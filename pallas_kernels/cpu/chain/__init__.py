"""Runs a chain of products on one block of rows at a time. In the order of reading:

schedule.py  the passes over the columns, and which values wait in scratch between them
skipping.py  which columns a mask hides, and when leaving them out changes nothing
matrices.py  the matrices in scratch: how they are loaded, multiplied and stored
kernel.py    the kernel
blocking.py  the sizes of its blocks, its scratch and its time
routine.py   plan, call and launch
"""
