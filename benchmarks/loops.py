"""Recurrent networks, an ODE and a simulation under `ck.jit`, beside `jax.jit` and PyTorch, with gradients.

pip install ".[peers]"
python -m benchmarks.loops

Values are checked against `jax.jit`'s. PyTorch runs its own `LSTM` and `GRU`, with weights of its own.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from absl import app
from jax import lax
from jax.typing import DTypeLike

import cubek_jax as ck
from benchmarks import harness
from benchmarks.harness import Tensor

# The cell, the batch, the width and the steps.
_CELLS: dict[str, tuple[Callable[..., nn.RNNCellBase], int, int, int]] = {
    "optimized_lstm": (nn.OptimizedLSTMCell, 24, 192, 80),
    "lstm": (nn.LSTMCell, 1, 96, 300),
    "gru": (nn.GRUCell, 48, 80, 120),
}
_DT = 0.02

Weights = Sequence[tuple[Tensor, Tensor]]
Turn = Callable[[ModuleType, Weights, Tensor], tuple[Tensor, Tensor]]  # Gives the next state, and a cost.


def _mlp(library: ModuleType, weights: Weights, x: Tensor) -> Tensor:
    for w, bias in weights[:-1]:
        x = library.tanh(x @ w + bias)
    return x @ weights[-1][0] + weights[-1][1]


def _runge_kutta(library: ModuleType, weights: Weights, y: Tensor) -> tuple[Tensor, Tensor]:
    slopes = [_mlp(library, weights, y)]
    for share in (0.5, 0.5, 1):
        slopes.append(_mlp(library, weights, y + share * _DT * slopes[-1]))
    y = y + _DT / 6 * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3])
    return y, (y * y).mean()


def _pendulum(library: ModuleType, weights: Weights, state: Tensor) -> tuple[Tensor, Tensor]:
    angle, speed = state[:, 0], state[:, 1]
    torque = _mlp(library, weights, library.stack([library.cos(angle), library.sin(angle), speed], -1))[:, 0]
    speed = speed + _DT * (torque - library.sin(angle))
    return library.stack([angle + _DT * speed, speed], -1), (angle**2 + 0.1 * torque**2).mean()


# The turn, the state's shape, the widths of the MLP and the steps.
_SYSTEMS: dict[str, tuple[Turn, tuple[int, int], Sequence[int], int]] = {
    "ode": (_runge_kutta, (24, 8), (8, 96, 96, 8), 100),
    "pendulums": (_pendulum, (128, 2), (3, 64, 64, 1), 200),
}
NAMES = (*_CELLS, *_SYSTEMS)
# The loss, its arguments, and what makes PyTorch's rival.
Loop = tuple[Callable[..., jax.Array], Sequence[Any], Callable[[], harness.Rival]]


def _cell(name: str, dtype: DTypeLike) -> Loop:
    cell, batch, width, steps = _CELLS[name]
    x = np.random.default_rng(0).standard_normal((batch, steps, width), np.float32)
    model, weights = nn.RNN(cell(width, param_dtype=dtype)), nn.RNN(cell(width)).init(jax.random.key(0), x)

    def in_torch() -> harness.Rival:
        import torch

        own, inputs = (
            (torch.nn.GRU if name == "gru" else torch.nn.LSTM)(width, width, batch_first=True),
            torch.from_numpy(x),
        )
        return lambda: torch.autograd.grad(own(inputs)[0].square().mean(), list(own.parameters()))

    return lambda *arguments: jnp.square(model.apply(*arguments)).mean(), (weights, x), in_torch


def _system(name: str) -> Loop:
    (turn, shape, widths, steps), rng = _SYSTEMS[name], np.random.default_rng(0)
    weights = [
        (rng.standard_normal(pair, np.float32) / pair[0] ** 0.5, np.zeros(pair[1], np.float32))
        for pair in itertools.pairwise(widths)
    ]
    start = rng.standard_normal(shape, np.float32)

    def loss(weights: Weights, state: jax.Array) -> jax.Array:
        return lax.scan(lambda state, _: turn(jnp, weights, state), state, length=steps)[1].mean()

    def in_torch() -> harness.Rival:
        import torch

        own = jax.tree.map(lambda array: torch.from_numpy(array).requires_grad_(), weights)

        def run() -> Sequence[Tensor]:
            state, costs = torch.from_numpy(start), []
            for _ in range(steps):
                state, cost = turn(torch, own, state)
                costs.append(cost)
            return torch.autograd.grad(torch.stack(costs).mean(), jax.tree.leaves(own))

        return run

    return loss, (weights, start), in_torch


def step_for(name: str, dtype: DTypeLike) -> tuple[harness.Step, Callable[[], harness.Rival]]:
    """The loss and its gradients, and what makes PyTorch's rival in f32."""
    loss, arguments, in_torch = _cell(name, dtype) if name in _CELLS else _system(name)
    arguments = jax.tree.map(lambda x: jnp.asarray(x, dtype), arguments)
    return harness.Step(jax.value_and_grad(loss), arguments), in_torch


def build(name: str) -> harness.Case:
    step, in_torch = step_for(name, np.float32)
    plain = step.rival(jax.jit)
    rivals = {harness.OURS: step.rival(ck.jit)} | ({"xla": plain} if "xla" in harness.peers() else {})
    rivals |= {"torch": in_torch()} if "torch" in harness.peers() else {}
    return harness.Case(name, "loops", rivals, expected=plain, foreign=["torch"], is_model=True)


def main(_: Sequence[str]) -> None:
    specs = harness.chosen([{"name": name} for name in NAMES])
    harness.run(
        "Loops under ck.jit, with gradients, f32", [functools.partial(build, spec["name"]) for spec in specs]
    )


if __name__ == "__main__":
    app.run(main)
