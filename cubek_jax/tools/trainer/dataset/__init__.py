"""The trainer's `--data`: a user's .npz as channels-last images and class indices. See docs/trainer.md."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cubek_jax.tools.trainer.dataset import archive, classes, pixels
from cubek_jax.tools.trainer.dataset.messages import DataError

__all__ = ["DataError", "Dataset", "load"]


class Dataset(NamedTuple):
    images: np.ndarray  # [count, height, width, channels]
    labels: np.ndarray  # [count]
    reading: str  # How the file was read, for the user to check.


def load(
    path: str,
    *,
    images_name: str | None = None,
    labels_name: str | None = None,
    layout: str | None = None,
    image_shape: Sequence[int] | None = None,
) -> Dataset:
    """Reads an .npz. Raises `DataError` if it is unusable, or ambiguous in a way that no option settles."""
    stored_images, stored_labels = archive.read(path, images_name, labels_name)
    pixels.check(stored_images)
    labels, labels_reading = classes.indices(stored_labels, len(stored_images.values))
    images, images_reading = pixels.channels_last(stored_images, len(labels), layout, image_shape)
    reading = f"images: {stored_images} read as {images_reading}\n"
    reading += f"labels: {stored_labels} read as {labels_reading}"
    return Dataset(images, labels, reading)
