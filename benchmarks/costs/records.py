"""The measurements, in a file for each processor: real products, each with the times of some blueprints."""

import dataclasses
import json
import pathlib
from typing import Any, NamedTuple

import jax.numpy as jnp

from pallas_kernels.planning import tuning
from pallas_kernels.planning.blueprint import Blueprint
from pallas_kernels.planning.device import Cpu
from pallas_kernels.problems import Array, Product
from pallas_kernels.problems.geometry import Window
from pallas_kernels.problems.product import SLOTS, Form, FusedWork

FOLDER = pathlib.Path(__file__).parent


class Record(NamedTuple):
    problem: Product
    microseconds: dict[Blueprint, float]


class Measurements(NamedTuple):
    """Those of one processor, whose measured peak is `flops`."""

    device: Cpu
    flops: float
    records: list[Record]

    def write(self, path: pathlib.Path) -> None:
        """One product to a line."""
        lines = ",\n".join(json.dumps(_encoded(record), separators=(",", ":")) for record in self.records)
        device = json.dumps(dataclasses.asdict(dataclasses.replace(self.device, dots=())))
        path.write_text(f'{{"device": {device}, "flops": {self.flops:.3g}, "products": [\n{lines}\n]}}\n')

    @staticmethod
    def read(path: pathlib.Path) -> "Measurements":
        content = json.loads(path.read_text())
        device = Cpu(**content["device"] | {"dots": ()})
        return Measurements(device, content["flops"], list(map(_decoded, content["products"])))


def _encoded(record: Record) -> dict[str, Any]:
    problem = record.problem
    return {
        "form": dataclasses.astuple(problem.form),
        "slot": problem.slot,
        "arrays": [(problem.array(slot).shape, problem.array(slot).dtype.name) for slot in SLOTS],
        "fused_work": problem.fused_work,
        "times": [
            (tuning.encode(blueprint), round(time, 1)) for blueprint, time in record.microseconds.items()
        ],
    }


def _decoded(entry: dict[str, Any]) -> Record:
    windows, *others = entry["form"]
    form = Form(tuple(Window(*window) for window in windows), *others)
    x, w, y = (Array(tuple(shape), jnp.dtype(dtype)) for shape, dtype in entry["arrays"])
    fused_work = tuple(
        FusedWork(slot, tuple(cuts), arrays, work) for slot, cuts, arrays, work in entry["fused_work"]
    )
    times = {Blueprint(**fields): time for fields, time in entry["times"]}
    return Record(Product(form, entry["slot"], x, w, y, fused_work=fused_work), times)
