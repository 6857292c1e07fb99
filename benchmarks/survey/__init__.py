"""Every distinct layer of a dozen real models.

record.py    writes layers.json from the models
layers.py    turns that into workloads, and deals them into two halves
__main__.py  times them beside the peers, and lists them by the time lost
"""
