"""A few rows times weights that far exceed the cache: f32, int8 and int4, on either axis and layout.

python -m benchmarks.quantized.matmul --peers=onnx
"""

import functools
import itertools
import statistics
import sys
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags, logging

import cubek_jax as ck
from benchmarks import harness, machine
from cubek_jax.tools import peaks

ROWS = flags.DEFINE_list("rows", ["1", "2", "4", "256"], "The rows of each case.")
SIDES = flags.DEFINE_list("sides", ["8192", "14336"], "The weights' inputs and outputs.")
BLOCK_SIZE = flags.DEFINE_integer("block_size", 32, "The elements to a scale for int4. int8 has 128.")

Rival = Callable[[jax.Array], object]
_TOLERANCE = {False: 1e-4, True: 2e-2}  # By whether the activations are rounded too.


def _race(x: jax.Array, rivals: dict[str, tuple[Rival, jax.Array | ck.QuantizedArray]]) -> dict[str, float]:
    """The median seconds of each rival, which comes with the `[in, out]` weights that it stands for."""
    for name, (rival, w) in rivals.items():
        expected = x[:4] @ jnp.asarray(w)
        actual = np.asarray(rival(x)).reshape(len(x), -1)[:4]
        if not np.linalg.norm(actual - expected) <= _TOLERANCE["activations" in name] * np.linalg.norm(
            expected
        ):
            sys.exit(f"{name} is wrong")
    calls = {name: functools.partial(rival, x) for name, (rival, _) in rivals.items()}
    return {
        name: statistics.median(times) for name, times in harness.race(calls, harness.SECONDS.value).items()
    }


def _ours(w: jax.Array | ck.QuantizedArray, is_out_in: bool) -> Rival:
    product = jax.jit(functools.partial(ck.matmul, transpose_b=is_out_in))
    return lambda x: product(x, w).block_until_ready()


def main(argv: Sequence[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"unexpected arguments {argv[1:]}")
    logging.set_verbosity(logging.WARNING)
    peak, rng, sides = peaks.peak(), np.random.default_rng(0), tuple(map(int, SIDES.value))
    print(f"{machine.describe()}; {peak}")
    for is_out_in, along in itertools.product([False, True], ["in", "out"]):
        w = jnp.asarray(rng.standard_normal(sides[:: -1 if is_out_in else 1], np.float32))
        quantize = functools.partial(
            ck.quantize, w, axis=int(is_out_in == (along == "in")), scale_dtype=jnp.bfloat16
        )
        small = {
            "int8": quantize("int8", block_size=128),
            "int4": quantize("int4", block_size=BLOCK_SIZE.value),
        }
        weights: dict[str, jax.Array | ck.QuantizedArray] = {"f32": w, **small}
        rivals = {name: (_ours(own, is_out_in), own.T if is_out_in else own) for name, own in weights.items()}
        if "onnx" in harness.peers() and (is_out_in, along) == (False, "in"):
            from benchmarks.quantized import onnx_peer

            for (peer, level), (kind, codes) in itertools.product(onnx_peer.LEVELS.items(), small.items()):
                rivals[f"{kind} by {peer}"] = onnx_peer.matmul(codes, level), codes
        for rows in map(int, ROWS.value):
            seconds = _race(jnp.asarray(rng.standard_normal((rows, sides[0]), np.float32)), rivals)
            cells = [f"{'[out, in]' if is_out_in else '[in, out]'}, blocks along {along:3}, {rows:3} rows"]
            for name, own in weights.items():
                share = own.nbytes / seconds[name] / peak.bandwidth
                cells.append(f"{name} {1e3 * seconds[name]:6.2f} ms, {share:4.0%} of memory")
            for wide, narrow in itertools.pairwise(weights):
                cells.append(f"{narrow} {seconds[wide] / seconds[narrow]:.2f}x {wide}")
            cells += [f"{name} {1e3 * time:.2f} ms" for name, time in seconds.items() if name not in weights]
            print(" | ".join(cells), flush=True)


if __name__ == "__main__":
    app.run(main)
