"""Finds each table of `PRICES` from this folder's files: the main loop's, Winograd's and XLA's.

python -m benchmarks.costs.fit

Nothing runs. Regret is the time of the choice that the prices rank first, over the best that was measured: of
a product's blueprints, or of XLA and the kernels for an op. It is given for those that a fit held out.
The printed prices are fitted to all.
"""

import dataclasses
import json
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from absl import app

from benchmarks.costs import lax_ops, records
from cubek_jax.programs import gains
from pallas_kernels.cpu import speeds
from pallas_kernels.cpu.convolution.winograd import cost as winograd
from pallas_kernels.cpu.convolution.winograd.layout import Layout
from pallas_kernels.cpu.matmul import cost
from pallas_kernels.cpu.matmul.blocking import Blocking

# What matters is which of a product's blueprints is faster. Its time as a whole counts this much beside that.
_LEVEL_WEIGHT = 0.3
_NOISE = 0.05  # Errors beyond this share count in proportion, and not squared.
_CALL_CYCLES = 1e5  # A first guess at what a call from Python adds to each time.
_FOLDS, _ITERATIONS, _DAMPING = 4, 100, 1e-2


class Sample(NamedTuple):
    """A row for each way to run something: how much it does of each priced thing, and the measured cycles."""

    family: str
    amounts: np.ndarray
    unpriced: np.ndarray
    cycles: np.ndarray

    def regret(self, prices: np.ndarray) -> float:
        return self.cycles[np.argmin(self.amounts @ prices + self.unpriced)] / self.cycles.min()


def sample(processor: str, measured: records.Measurements, record: records.Record) -> Sample:
    device, rows, is_winograd = measured.device, [], record.problem.form.algorithm == "winograd"
    megahertz = measured.flops / 1e6 / (device.cores * device.multipliers * device.vector_bytes / 2)
    device = dataclasses.replace(device, cores=speeds.workers(record.problem, device))
    for blueprint in record.microseconds:
        if is_winograd:
            layout = Layout(record.problem, blueprint)
            amounts, cycles = winograd.amounts(layout, device), winograd.cycles(layout, device)
            share = speeds.share(layout.programs, device.cores)
        else:
            blocking = Blocking(record.problem, blueprint)
            amounts, cycles = cost.amounts(blocking, device), cost.cycles(blocking, device)
            share = speeds.share(blocking.programs * blocking.splits, device.cores)
        prices = winograd.PRICES if is_winograd else cost.PRICES
        row = [share * amounts[name] for name in prices]
        rows.append([*row, cycles - np.dot(row, [*prices.values()])])
    table = np.array(rows, float)
    return Sample(
        processor, table[:, :-1], table[:, -1], megahertz * np.array([*record.microseconds.values()])
    )


def fitted(samples: Sequence[Sample], start: Mapping[str, float]) -> np.ndarray:
    """Damped Gauss-Newton on the logarithms, which keeps the prices positive."""
    amounts, unpriced, times = (np.concatenate(each) for each in list(zip(*samples, strict=True))[1:])
    counts = np.array([len(each.cycles) for each in samples])

    def centred(values: np.ndarray) -> np.ndarray:
        means = (np.add.reduceat(values, np.cumsum(counts) - counts).T / counts).T
        return values - (1 - _LEVEL_WEIGHT) * means.repeat(counts, 0)

    unknowns = np.log([*start.values(), _CALL_CYCLES])
    for _ in range(_ITERATIONS):
        parts = np.c_[amounts, np.ones(len(times))] * np.exp(unknowns)
        estimates = parts.sum(1) + unpriced
        slopes, errors = centred(parts / estimates[:, None]), centred(np.log(times / estimates))
        weighted = slopes.T / np.maximum(abs(errors) / _NOISE, 1)
        step = np.linalg.solve(weighted @ slopes + _DAMPING * np.eye(len(unknowns)), weighted @ errors)
        unknowns += np.clip(step, -0.5, 0.5)
    return np.exp(unknowns[:-1])


def samples(of_winograd: bool = False) -> list[Sample]:
    paths = [
        path for path in sorted(records.FOLDER.glob("*.json")) if ("winograd" in path.stem) == of_winograd
    ]
    files = {path.stem: records.Measurements.read(path) for path in paths}
    return [sample(name, measured, record) for name, measured in files.items() for record in measured.records]


def against_xla() -> list[Sample]:
    """XLA's row and ours, for each op. Our passes are at today's prices."""
    header, *lines = map(json.loads, lax_ops.FILE.read_text().splitlines())
    found = []
    for fields, microseconds in lines:
        op = gains.Op.of(lax_ops.Op(*fields).equation())
        cycles, copies = gains.on_kernels(op)
        amounts = np.array(
            [[own[name] for name in gains.PRICES] for own in (gains.on_xla(op), copies)], float
        )
        measured = 1e3 * header["gigahertz"] * np.array(microseconds)
        found.append(Sample(f"XLA's {fields[0]}", amounts, np.array([0, cycles]), measured))
    return found


def report(found: Sequence[Sample], prices: Mapping[str, float]) -> None:
    others = ([each for i, each in enumerate(found) if i % _FOLDS != fold] for fold in range(_FOLDS))
    folds, today = [fitted(each, prices) for each in others], [np.array([*prices.values()])] * _FOLDS
    for family in dict.fromkeys(each.family for each in found):
        own = {i: each for i, each in enumerate(found) if each.family == family}
        print(f"{family}: {sum(len(each.cycles) for each in own.values())} times of {len(own)} problems")
        for title, fits in (("held out", folds), ("today's prices", today)):
            regrets = [each.regret(fits[i % _FOLDS]) for i, each in own.items()]
            print(
                f"  regret, {title}: mean {statistics.geometric_mean(regrets):.3f}, worst {max(regrets):.2f}"
            )
    for name, price in zip(prices, fitted(found, prices), strict=True):
        print(f'    "{name}": {float(f"{price:.2g}")},')


def main(_: Sequence[str]) -> None:
    report(samples(), cost.PRICES)
    report(samples(of_winograd=True), winograd.PRICES)
    report(against_xla(), gains.PRICES)


if __name__ == "__main__":
    app.run(main)
