"""Finds the prices in `cpu/matmul/cost.py` from this folder's files, and says how well they choose.

python -m benchmarks.costs.fit

Nothing runs. Regret is the time of the blueprint that the prices rank first, over the best that was measured
for its product. It is given for products that were held out of a fit. The printed prices are fitted to all.
"""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from absl import app

from benchmarks.costs import records
from pallas_kernels.cpu import speeds
from pallas_kernels.cpu.matmul import cost
from pallas_kernels.cpu.matmul.blocking import Blocking

# What matters is which of a product's blueprints is faster. Its time as a whole counts this much beside that.
_LEVEL_WEIGHT = 0.3
_NOISE = 0.05  # Errors beyond this share count in proportion, and not squared.
_CALL_CYCLES = 1e5  # A first guess at what a call from Python adds to each time.
_FOLDS, _ITERATIONS, _DAMPING = 4, 100, 1e-2


class Sample(NamedTuple):
    """A product, with a row for each blueprint: what one core does of each priced thing, and the cycles."""

    processor: str
    amounts: np.ndarray
    unpriced: np.ndarray
    cycles: np.ndarray

    def regret(self, prices: np.ndarray) -> float:
        return self.cycles[np.argmin(self.amounts @ prices + self.unpriced)] / self.cycles.min()


def sample(processor: str, measured: records.Measurements, record: records.Record) -> Sample:
    device, rows = measured.device, []
    megahertz = measured.flops / 1e6 / (device.cores * device.multipliers * device.vector_bytes / 2)
    device = dataclasses.replace(device, cores=speeds.workers(record.problem, device))
    for blueprint in record.microseconds:
        blocking = Blocking(record.problem, blueprint)
        amounts = cost.amounts(blocking, device)
        share = speeds.share(blocking.programs * blocking.splits, device.cores)
        unpriced = cost.cycles(blocking, device) - share * cost.priced(amounts) + share * amounts["step"]
        rows.append([*(share * amounts[name] for name in cost.PRICES), unpriced])
    table = np.array(rows, float)
    return Sample(
        processor, table[:, :-1], table[:, -1], megahertz * np.array([*record.microseconds.values()])
    )


def fitted(samples: Sequence[Sample]) -> np.ndarray:
    """Damped Gauss-Newton on the logarithms, which keeps the prices positive."""
    amounts, unpriced, times = (np.concatenate(each) for each in list(zip(*samples, strict=True))[1:])
    counts = np.array([len(each.cycles) for each in samples])

    def centred(values: np.ndarray) -> np.ndarray:
        means = (np.add.reduceat(values, np.cumsum(counts) - counts).T / counts).T
        return values - (1 - _LEVEL_WEIGHT) * means.repeat(counts, 0)

    unknowns = np.log([*cost.PRICES.values(), _CALL_CYCLES])
    for _ in range(_ITERATIONS):
        parts = np.c_[amounts, np.ones(len(times))] * np.exp(unknowns)
        estimates = parts.sum(1) + unpriced
        slopes, errors = centred(parts / estimates[:, None]), centred(np.log(times / estimates))
        weighted = slopes.T / np.maximum(abs(errors) / _NOISE, 1)
        step = np.linalg.solve(weighted @ slopes + _DAMPING * np.eye(len(unknowns)), weighted @ errors)
        unknowns += np.clip(step, -0.5, 0.5)
    return np.exp(unknowns[:-1])


def samples() -> list[Sample]:
    files = {path.stem: records.Measurements.read(path) for path in sorted(records.FOLDER.glob("*.json"))}
    return [sample(name, measured, record) for name, measured in files.items() for record in measured.records]


def main(_: Sequence[str]) -> None:
    found, today = samples(), np.array([*cost.PRICES.values()])
    folds = [fitted([each for i, each in enumerate(found) if i % _FOLDS != fold]) for fold in range(_FOLDS)]
    for processor in dict.fromkeys(each.processor for each in found):
        own = {i: each for i, each in enumerate(found) if each.processor == processor}
        print(f"{processor}: {sum(len(each.cycles) for each in own.values())} times of {len(own)} products")
        for title, prices in (("held out", folds), ("today's prices", [today] * _FOLDS)):
            regrets = [each.regret(prices[i % _FOLDS]) for i, each in own.items()]
            print(
                f"  regret, {title}: mean {statistics.geometric_mean(regrets):.3f}, worst {max(regrets):.2f}"
            )
    for name, price in zip(cost.PRICES, fitted(found), strict=True):
        print(f'    "{name}": {float(f"{price:.2g}")},')


if __name__ == "__main__":
    app.run(main)
