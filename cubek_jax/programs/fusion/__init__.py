"""Finds virtual tensors in a differentiated program. Each step is a function of a graph (graph.py).

steps.py      runs these in turn:

reading.py    a jaxpr as a graph, through views.py, with arithmetic.py for its maps and reductions,
              moments.py for a normalisation's sums, and dequantizing.py for what reads quantized weights
widening.py   the bf16 work that is not rounded on its way to f32
absorbing.py  padding, cropping and transposing that a product can do for nothing
capturing.py  the work that needs no argument, which is done while compiling
chaining.py   products in a row as one kernel, in the regions.py that it finds by following their axes.py
placing.py    concatenations and updates that need no copy
hoisting.py   the packing that leaves a loop
storing.py    which values are stored, and which are computed again wherever they are read
grouping.py   which kernel computes each stored value and each sum
kernels.py    a group as a problem for the CPU's routines, with in_place.py for the copies that it skips
running.py    the graph as JAX operations again
"""
