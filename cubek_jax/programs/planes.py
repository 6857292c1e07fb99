"""The two forms of a depthwise convolution, each between the transposes that make it the other.

By pixels the channels are groups, and vectors run across them. By planes each channel is a convolution of its
own, on an instance axis, and vectors run along space. The faster one is that whose transposes cancel.
"""

import dataclasses

import jax
import jax.numpy as jnp

from cubek_jax.primitives.product import ProductPass
from pallas_kernels.problems import Product
from pallas_kernels.problems.product import SLOTS

# On shorter rows the two forms tie, transposes included.
_SHORTEST_ROW = 8

Factors = dict[str, jax.Array]


def suits_planes(problem: Product) -> bool:
    """Whether a pass with no instance axis is depthwise, with rows dense and long enough to go by planes."""
    form, last = problem.form, problem.form.windows[-1]
    is_depthwise = 1 < form.groups == problem.x.shape[-1] == problem.y.shape[-1]
    return is_depthwise and last.stride == last.dilation == 1 and last.outputs >= _SHORTEST_ROW


def by_planes(options: ProductPass, factors: Factors) -> jax.Array:
    """Runs a pass that was written by pixels in planes. The images and the channels become instance axes."""
    planar = dataclasses.replace(
        options, form=dataclasses.replace(options.form, groups=1), summed=(options.slot == "w", False)
    )
    transposed = {
        slot: jnp.moveaxis(array, -1, 0)[None] if slot == "w" else jnp.moveaxis(array, -1, 1)[:, :, None]
        for slot, array in factors.items()
    }
    result = planar.bind({slot: array[..., None] for slot, array in transposed.items()})["result"][..., 0]
    return jnp.moveaxis(result[0], 0, -1) if options.slot == "w" else jnp.moveaxis(result[:, :, 0], 1, -1)


def is_by_planes(problem: Product) -> bool:
    rank, shapes = problem.form.rank, [problem.array(slot).shape for slot in SLOTS]
    if not problem.form.windows or len(shapes[0]) == rank or problem.bias or problem.saved:
        return False
    return {(shape[-rank - 1], shape[-1]) for shape in shapes} == {(shapes[0][-rank - 1], 1)}


def by_pixels(options: ProductPass, factors: Factors) -> jax.Array:
    """Runs a pass that was written by planes in pixels. Its last instance axis becomes the groups."""
    axis = len(options.summed) - 1
    form = dataclasses.replace(options.form, groups=next(iter(factors.values())).shape[axis])
    grouped = dataclasses.replace(options, form=form, summed=options.summed[:-1])
    result = grouped.bind({slot: jnp.moveaxis(array[..., 0], axis, -1) for slot, array in factors.items()})
    return jnp.moveaxis(result["result"], -1, axis)[..., None]
