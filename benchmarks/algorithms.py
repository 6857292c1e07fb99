"""JAX's dot algorithms on f32 matrices: their time and their error, beside those of plain f32.

CUBEK_AMX=1 python -m benchmarks.algorithms --shape=1500,1280,1280

Without a matrix unit each is computed in full f32. With `--software` the tiles run in their software form,
which has AMX's errors and none of its speed.
"""

import functools
import statistics
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from absl import app, flags

import cubek_jax as ck
from benchmarks import harness, machine
from pallas_kernels import native

SHAPE = flags.DEFINE_list("shape", ["1500", "1280", "1280"], "The rows, the terms of a sum, and the columns.")
SOFTWARE = flags.DEFINE_bool("software", False, "Whether to plan for a matrix unit, and run it in software.")

_ALGORITHMS = None, "BF16_BF16_F32", "BF16_BF16_F32_X3", "BF16_BF16_F32_X6"


def main(_: Sequence[str]) -> None:
    (rows, terms, columns), rng = map(int, SHAPE.value), np.random.default_rng(0)
    a, b = (rng.standard_normal(shape, np.float32) for shape in ((rows, terms), (terms, columns)))
    exact, host, arguments = a.astype(float) @ b, native.settings().target, [jnp.asarray(a), jnp.asarray(b)]
    with native.configure(target=host.with_tiles(False) if SOFTWARE.value else host):
        rivals = {
            name or "f32": harness.Step(functools.partial(jnp.dot, precision=name), arguments).rival(ck.jit)
            for name in _ALGORITHMS
        }
        errors = {name: harness.distance(np.asarray(rival()[0]), exact) for name, rival in rivals.items()}
        times = harness.race(rivals, harness.SECONDS.value)
    print(f"{machine.describe()}\nmedian time, and relative L2 error against f64")
    for name, seconds in times.items():
        print(f"{name:18} {1e3 * statistics.median(seconds):8.2f} ms {errors[name]:8.1e}")


if __name__ == "__main__":
    app.run(main)
