"""The survey's workloads. The cost model may be fitted to one half, and the docs report the other."""

import importlib.resources
import json
import zlib
from collections.abc import Sequence

from benchmarks.harness import Spec

HALVES = ("fitted", "held_out")
BATCHES = (1, 8)
_OPTIONS = {"strides": "s", "padding": "p", "dilation": "d", "groups": "g", "output": "to"}


def workloads(batches: Sequence[int] = BATCHES) -> list[Spec]:
    """Each has the first `model` that runs it, its `count` in them all, and its `half` at every batch."""
    models = json.loads(importlib.resources.files(__package__).joinpath("layers.json").read_text())
    distinct: dict[str, Spec] = {}
    for model, layers in models.items():
        for layer in layers:
            name = _name(layer)
            half = HALVES[zlib.crc32(name.encode()) % 2]
            distinct.setdefault(name, layer | {"model": model, "half": half, "count": 0})
            distinct[name]["count"] += layer["count"]
    batched = [_batched(layer, batch) for layer in distinct.values() for batch in batches]
    return [spec | {"name": _name(spec)} for spec in batched]


def _batched(layer: Spec, batch: int) -> Spec:
    if "x" in layer:
        return layer | {"x": [batch, *layer["x"][1:]]}
    rows = "batch" if "batch" in layer else "m"
    return layer | {rows: batch * layer[rows]}


def _name(spec: Spec) -> str:
    def sizes(value: int | list[int]) -> str:
        each = value if isinstance(value, list) else [value]
        return "x".join(map(str, each))

    if "x" not in spec:
        product = sizes([spec[name] for name in ("batch", "m", "k", "n") if name in spec])
        return f"matmul {product}{'t' * spec.get('transpose_b', False)}"
    words = [str(spec.get("op", spec["family"])), sizes(spec["x"])]
    words += [f"w{sizes(spec['window'])}"] if "window" in spec else []
    words += [f"{letter}{sizes(spec[name])}" for name, letter in _OPTIONS.items() if name in spec]
    return " ".join(words + ([f"to{spec['out_channels']}"] if "out_channels" in spec else []))
