"""A model's weights as a whole:

nodes.py     pytrees one node at a time, with what they share and what they hide
choosing.py  which leaves are weights
trees.py     `quantize_tree` and `dequantize`
manifest.py  a tree as named tensors, and the JSON that says what each is
saving.py    `save` and `load`: the file, and fitting it to a template
"""
