"""What the benchmarks share: common flags, checking, interleaved timing and the report."""

import dataclasses
import importlib.resources
import importlib.util
import itertools
import json
import pathlib
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import jax
import numpy as np
from absl import app, flags, logging

from benchmarks import machine
from cubek_jax.tools import peaks

# Each peer, with the package that it needs.
_PEERS = {"xla": "jax", "torch": "torch", "onnx": "onnxruntime", "openvino": "openvino"}

WORKLOADS = flags.DEFINE_list("workloads", [], "Names, families or models of workloads; by default all.")
PEERS = flags.DEFINE_list(
    "peers",
    ["xla", "torch"],
    "The rivals. One that is not installed is left out. Only whole models race onnx and openvino.",
)
SECONDS = flags.DEFINE_float("seconds", 1.0, "Timing per rival and workload, at least.", lower_bound=0)
JSON = flags.DEFINE_string("json", None, "A file for the results, which benchmarks.chart can draw.")
flags.register_validator("peers", lambda peers: set(peers) <= set(_PEERS), f"may name {list(_PEERS)}")

Tensor = Any  # An array of JAX or of PyTorch.
Rival = Callable[[], Sequence[Tensor]]
Spec = dict[str, Any]  # An entry of workloads.json.
Row = dict[str, Any]  # One of the report.
OURS = "ours"
_ROUNDS = 5
# The first long step after a pause can take twice as long, since freed memory has gone back to the host.
_IN_A_ROW = 3
# PyTorch's and XLA's idle threads spin for a while, on the cores that the next rival needs.
_SETTLE = 0.02


@dataclasses.dataclass(frozen=True)
class Case:
    """One workload. Each rival computes a list of arrays and waits for it; one is named `OURS`.

    Attributes:
      expected: gives the results to check against where no peer races.
      references: the same for each rival of ours that computes something else than the peers do.
      tolerance: the relative L2 distance allowed for each array.
      flops: the arithmetic that the work needs, for the share of the machine's peak.
      traffic: the bytes that it must read and write.
      foreign: the peers that have weights of their own, so that their results say nothing of ours.
      is_model: whether the arrays are checked as one, since many of a model's gradients are only rounding
        errors; and whether each turn has a few calls in a row, as in a training loop.
    """

    name: str
    family: str
    rivals: Mapping[str, Rival]
    tolerance: float = 1e-4
    flops: float = 0
    traffic: float = 0
    expected: Rival | None = None
    references: Mapping[str, Rival] = dataclasses.field(default_factory=dict)
    foreign: Sequence[str] = ()
    is_model: bool = False


class Step(NamedTuple):
    """A model's function, with its arguments."""

    function: Callable[..., object]
    arguments: Sequence[Any]

    def rival(self, jit: Callable[..., Callable[..., object]]) -> Rival:
        """It leaves out the integers, such as the seeds of dropout, which would swamp the check."""
        compiled = jit(self.function)
        return lambda: [
            x
            for x in jax.tree.leaves(jax.block_until_ready(compiled(*self.arguments)))
            if x.dtype.kind not in "iu"
        ]


def peers() -> list[str]:
    return [peer for peer in PEERS.value if importlib.util.find_spec(_PEERS[peer])]


def chosen(specs: Sequence[Spec]) -> list[Spec]:
    """The workloads that `--workloads` names."""

    def names(spec: Spec) -> set[str]:
        return {spec[key] for key in ("name", "family", "model") if key in spec}

    known = set().union(*map(names, specs))
    if unknown := set(WORKLOADS.value) - known:
        raise app.UsageError(f"unknown workloads {sorted(unknown)}; choose from {sorted(known)}")
    return [spec for spec in specs if names(spec) & set(WORKLOADS.value or known)]


def workloads(kind: str) -> list[Spec]:
    listed = json.loads(importlib.resources.files("benchmarks").joinpath("workloads.json").read_text())
    return [{"family": kind} | spec for spec in listed[kind] if not spec.get("gpu_only")]


def jitted(function: Callable[..., object], *args: object) -> Rival:
    compiled = jax.jit(function)
    return lambda: jax.tree.leaves(jax.block_until_ready(compiled(*args)))


def onnx_rival(model: bytes, feed: Mapping[str, np.ndarray], threads: int) -> Rival:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its idle workers would otherwise spin on through the next rival's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model, options)
    return lambda: session.run(None, feed)


def openvino_rival(model: bytes, feed: Mapping[str, np.ndarray], threads: int, dtype: str) -> Rival:
    """Runs an ONNX model. Unless it is held to f32, OpenVINO takes bf16 where the processor has that."""
    import openvino

    core, hint = openvino.Core(), {"INFERENCE_PRECISION_HINT": "f32"} if dtype == "float32" else {}
    options = {"INFERENCE_NUM_THREADS": threads, **hint}
    request = core.compile_model(core.read_model(model), "CPU", options).create_infer_request()
    return lambda: list(request.infer(feed, share_inputs=True, share_outputs=True).values())


def _as_numpy(array: Tensor) -> np.ndarray:
    return array.detach().float().numpy() if hasattr(array, "detach") else np.asarray(array, np.float32)


def distance(actual: np.ndarray, expected: np.ndarray) -> float:
    """The relative L2 distance."""
    return float(np.linalg.norm(actual - expected)) / max(float(np.linalg.norm(expected)), 1e-30)


def check(case: Case) -> None:
    """Exits unless every rival of ours is right. It also compiles and warms up all of them."""

    def arrays_of(rival: Rival) -> list[np.ndarray]:
        arrays = list(map(_as_numpy, rival()))
        return [np.concatenate(arrays, None)] if case.is_model else arrays

    results = {name: arrays_of(rival) for name, rival in case.rivals.items()}
    by_peers = {name: results.pop(name) for name in _PEERS if name in results}
    by_peers = {name: arrays for name, arrays in by_peers.items() if name not in case.foreign}
    if case.expected and not by_peers:
        by_peers = {"the reference": arrays_of(case.expected)}
    for name, arrays in results.items():
        own = case.references.get(name)
        for source, wanted in ({"the reference": arrays_of(own)} if own else by_peers).items():
            for i, (actual, expected) in enumerate(zip(arrays, wanted, strict=True)):
                if not (found := distance(actual, expected)) <= case.tolerance:
                    problem = f"is {found:.1e} from {source}'s, over {case.tolerance:.0e}"
                    sys.exit(f"{case.name}: result {i} of {name} {problem}")


def race(
    rivals: Mapping[str, Callable[[], object]], seconds: float, in_a_row: int = 1
) -> dict[str, list[float]]:
    """The seconds of each call. Rivals take turns, so that a noisy spell hits them all."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(_ROUNDS):
        for name, rival in rivals.items():
            if sum(times[name]) > 4 * seconds and len(times[name]) > 1:
                continue
            time.sleep(_SETTLE)
            end = time.perf_counter() + seconds / _ROUNDS
            for calls in itertools.count(1):
                start = time.perf_counter()
                rival()
                times[name].append(time.perf_counter() - start)
                if start + times[name][-1] >= end and calls >= in_a_row:
                    break
    return times


def _summary(case: Case, times: dict[str, list[float]], peak: peaks.Peak) -> Row:
    quartiles = {name: np.percentile(samples, [25, 50, 75]) for name, samples in times.items()}
    ours = quartiles[OURS][1]
    ratios = {name: median / ours for name, (_, median, _) in quartiles.items() if name != OURS}
    of_peers = [ratios[peer] for peer in _PEERS if peer in ratios]
    shares = {"fma": case.flops / peak.flops / ours, "memory": case.traffic / peak.bandwidth / ours}
    bound = max(shares, key=shares.__getitem__)
    return {
        "name": case.name,
        "family": case.family,
        "milliseconds": {name: 1e3 * median for name, (_, median, _) in quartiles.items()},
        "spread": {name: (high - low) / median for name, (low, median, high) in quartiles.items()},
        "ratios": ratios | ({"best": min(of_peers)} if len(of_peers) > 1 else {}),
        "bound": bound,
        "share_of_peak": shares[bound],
    }


def _line(row: Row) -> str:
    cells = [f"{row['name']:22}"]
    for name, milliseconds in row["milliseconds"].items():
        ratio = f" {row['ratios'][name]:6.2f}x" if name != OURS else ""
        cells.append(f"{name} {milliseconds:8.2f} ms ±{row['spread'][name]:<4.0%}{ratio}")
    if row["share_of_peak"]:
        cells.append(f"{row['share_of_peak']:4.0%} of {row['bound']} peak")
    return " | ".join(cells)


def run(title: str, cases: Iterable[Callable[[], Case]]) -> list[Row]:
    """Builds, checks, times and prints one case at a time. A ratio above 1 means that ours is faster."""
    logging.set_verbosity(logging.WARNING)
    peak, rows = peaks.peak(), []
    print(f"{title}\n{machine.describe()}; {peak}\nmedian ±interquartile range; a ratio above 1 is a win")
    for i, build in enumerate(cases, 1):
        print(
            f"[{i}/{len(cases)}]" if isinstance(cases, Sized) else f"[{i}]",
            end=" ",
            file=sys.stderr,
            flush=True,
        )
        check(case := build())
        rows.append(_summary(case, race(case.rivals, SECONDS.value, _IN_A_ROW if case.is_model else 1), peak))
        print(_line(rows[-1]), flush=True)
    for family in dict.fromkeys(row["family"] for row in rows):
        members = [row["ratios"] for row in rows if row["family"] == family]
        for peer in members[0] if len(members) > 1 else ():
            ratios = [member[peer] for member in members if peer in member]
            mean = statistics.geometric_mean(ratios)
            print(f"{family} against {peer}: geometric mean {mean:.2f}x, worst {min(ratios):.2f}x")
    if JSON.value:
        report = {
            "title": title,
            "machine": machine.describe(),
            "peak": dataclasses.asdict(peak),
            "rows": rows,
        }
        pathlib.Path(JSON.value).write_text(json.dumps(report, indent=1) + "\n")
    return rows
