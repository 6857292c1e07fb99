"""Writes a sharded program as the program of one device, which is then fused like any other.

JAX's partitioner decides how each value is sharded. What follows from that is done here, since a fused kernel
cannot be divided afterwards. XLA runs the collectives, and any equation that has no rule.

program.py      cuts a marked program into `shard_map`s, before JAX lowers it, after these steps:

flattening.py   calls in line, so that each value has a variable of its own
propagation.py  the sharding of each variable, from Shardy
factors.py      the axes along which each primitive can be cut
layouts.py      for each equation, the cut that moves least, with shards.py for the moves
stages.py       the order in which the devices and XLA take turns
localizing.py   the equations on one device's shards, with sums.py for the sums that can wait
"""
