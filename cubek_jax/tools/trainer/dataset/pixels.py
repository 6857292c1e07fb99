"""Turns stored images into `[count, height, width, channels]`.

A layout names the stored axes in order: N counts the images, H is the height, W the width and C the channels.
"""

import math
from collections.abc import Sequence

import numpy as np

from cubek_jax.tools.trainer.dataset.messages import DataError, Stored

# Grey, grey with alpha, RGB and RGBA. So short an axis is more likely the channels than a side.
_FEW_CHANNELS = 4
# Batches are normalised by their variance in float32, which squares the values.
_LARGEST_VALUE = math.sqrt(np.finfo(np.float32).max)
_ORDERS = {"NHWC": "channels-last", "NCHW": "channels-first", "NHW": "grey"}


def check(stored: Stored) -> None:
    images = stored.values
    if images.dtype.kind not in "biuf":
        raise DataError(f"the images {stored} must be pixels as real numbers, not {images.dtype}")
    if images.ndim < 2 or not images.size:
        raise DataError(f"{stored} holds no images; they should be [count, height, width, channels]")
    extreme = np.abs([float(images.min()), float(images.max())]).max()
    if not np.isfinite(extreme):
        raise DataError(f"the images {stored} hold NaN or infinity; replace them with finite numbers")
    if extreme > _LARGEST_VALUE:
        raise DataError(f"the images {stored} reach {extreme:.1e}, too large for float32; scale or clip them")


def channels_last(
    stored: Stored, count: int, layout: str | None, image_shape: Sequence[int] | None
) -> tuple[np.ndarray, str]:
    """The `count` images as NHWC, and how they were read. The shape decides what the options leave open."""
    layout = layout and layout.upper()
    if layout and sorted(layout) not in (sorted("NHW"), sorted("NHWC")):
        raise DataError(f"--layout must order the letters NHWC or NHW, such as NCHW, not `{layout}`")
    if image_shape or stored.values.ndim == 2:
        stored = _unflattened(stored, count, layout, image_shape)
    images = stored.values
    layout = layout or _inferred_layout(stored, count)
    if len(layout) != images.ndim:
        raise DataError(f"--layout={layout} names {len(layout)} axes, but {stored} has {images.ndim}")
    if (stored_count := images.shape[layout.index("N")]) != count:
        raise DataError(
            f"with --layout={layout}, {stored} is {stored_count} images, but there are {count} labels"
        )
    description = _described(images.shape, layout)
    if "C" not in layout:
        images, layout = images[..., None], layout + "C"
    return images.transpose([layout.index(axis) for axis in "NHWC"]), description


def _described(shape: Sequence[int], layout: str) -> str:
    sizes = {"C": 1} | dict(zip(layout, shape, strict=True))
    order = _ORDERS.get(layout, "count-last" if layout.endswith("N") else "as given")
    channels = f"{sizes['C']} channels" if sizes["C"] > 1 else "1 channel"
    return f"{layout} ({order}: {sizes['N']} images of {sizes['H']}x{sizes['W']} with {channels})"


def _counts_differ(stored: Stored, count: int) -> DataError:
    message = f"the lengths differ: {stored} has {len(stored.values)} images, but there are {count} labels"
    if count in stored.values.shape[1:]:
        return DataError(f"{message}; if another axis counts the images, give --layout, such as HWCN or HWN")
    return DataError(f"{message}; save one label per image")


def _unflattened(stored: Stored, count: int, layout: str | None, image_shape: Sequence[int] | None) -> Stored:
    images = stored.values
    count_last = layout.endswith("N") if layout else len(images) != count
    if images.shape[-1 if count_last else 0] != count:
        raise _counts_differ(stored, count)
    length = images.size // count
    if not image_shape:
        side = math.isqrt(length)
        if side**2 != length or side <= _FEW_CHANNELS:
            raise DataError(
                f"the images {stored} are flat, and {length} values do not show their shape; give it in "
                "the stored order, such as --image_shape=32,32,3, or 3,32,32 for channels first"
            )
        image_shape = (side, side)
    if math.prod(image_shape) != length or min(image_shape) < 1:
        raise DataError(
            f"--image_shape {tuple(image_shape)} does not fit the {length} values per image of {stored}"
        )
    return Stored(stored.name, images.reshape((*image_shape, count) if count_last else (count, *image_shape)))


def _inferred_layout(stored: Stored, count: int) -> str:
    shape = stored.values.shape
    if len(shape) not in (3, 4):
        raise DataError(
            f"the images {stored} must have 2 to 4 axes; give --image_shape if each is one 2-D image"
        )
    if shape[-1] == count and _is_count_last(shape):
        return "HWCN" if len(shape) == 4 else "HWN"
    if shape[0] != count:
        raise _counts_differ(stored, count)
    if len(shape) == 3:
        shorter, longer = sorted(shape[1:])
        side = math.isqrt(longer)
        if shorter <= _FEW_CHANNELS < side and side**2 == longer:
            unfolded = f"{side},{side},{shorter}" if shape[1] == longer else f"{shorter},{side},{side}"
            raise DataError(
                f"the layout of {stored} is ambiguous: pass --layout=NHW for grey images of "
                f"{shape[1]}x{shape[2]}, or --image_shape={unfolded} for flattened ones of {side}x{side}"
            )
        return "NHW"
    if layout := _place_of_channels(*shape[1:]):
        return layout
    layouts = ["NHWC", "NCHW", "HWCN"] if shape[-1] == count else ["NHWC", "NCHW"]
    choices = " or ".join(f"--layout={_described(shape, layout)}" for layout in layouts)
    raise DataError(f"the layout of {stored} is ambiguous: pass {choices}")


def _is_count_last(shape: Sequence[int]) -> bool:
    """Whether all axes but the last look like one image. The last may match the labels' count by chance."""
    height, width, *channels, count = shape
    if not channels:
        return height == width != count
    return channels[0] <= _FEW_CHANNELS < min(height, width) and (height == width or height != count)


def _place_of_channels(first: int, middle: int, last: int) -> str | None:
    """NHWC or NCHW for an image of this shape, or None if both or neither are plausible.

    The signs of a reading are few channels and square sides. Channels-last is this library's own layout, so
    it needs less than channels-first does.
    """
    signs_of_last = (last <= _FEW_CHANNELS) + (first == middle)
    signs_of_first = (first <= _FEW_CHANNELS) + (middle == last)
    if signs_of_last > signs_of_first or first == middle == last == 1:
        return "NHWC"
    if signs_of_last:
        return None
    if signs_of_first:
        return "NCHW" if first <= _FEW_CHANNELS or first < middle else None
    # Many channels and oblong sides: the channels must be the shortest axis, and leave the squarer image.
    if last < min(first, middle) and _aspect(first, middle) <= _aspect(middle, last):
        return "NHWC"
    if 2 * first <= min(middle, last) and _aspect(middle, last) < _aspect(first, middle):
        return "NCHW"
    return None


def _aspect(height: int, width: int) -> float:
    return max(height, width) / min(height, width)
