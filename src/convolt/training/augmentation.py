"""Label-preserving image augmentation: shift, rotation with zoom, horizontal flip and erasing."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates

from convolt.data.dataset import Array
from convolt.training.options import Augmentation

_MAX_SHIFT_FRACTION = 1 / 14  # two pixels of a 28-pixel image
_MAX_ROTATION = np.radians(12)
_MAX_ZOOM = 0.1
_ERASED_FRACTION_RANGE = (0.15, 0.5)  # of the height and of the width


def augment_images(
    images: Array, augmentations: tuple[Augmentation, ...], random: np.random.Generator
) -> jax.Array:
    """Transform each image of a (count, height, width, channels) batch independently."""
    count, image_size = len(images), np.array(images.shape[1:3])
    matrices = np.tile(np.eye(2), (count, 1, 1))
    shifts, erased_boxes = np.zeros((count, 2)), np.zeros((count, 2, 2))
    if "shift" in augmentations:
        # Integer offsets, so that a shift alone needs no interpolation.
        max_shift = np.maximum(1, np.round(image_size * _MAX_SHIFT_FRACTION))
        shifts += random.integers(-max_shift, max_shift + 1, (count, 2))
    if has_rotation := "turn" in augmentations:
        angles = random.uniform(-_MAX_ROTATION, _MAX_ROTATION, count)
        cos, sin = np.cos(angles), np.sin(angles)
        matrices = np.stack([cos, -sin, sin, cos], axis=1).reshape(count, 2, 2)
        matrices *= random.uniform(1 - _MAX_ZOOM, 1 + _MAX_ZOOM, (count, 1, 2))
    if "mirror" in augmentations:
        matrices[:, :, 1] *= random.choice([-1, 1], (count, 1))
    if "erase" in augmentations:
        box_sizes = image_size * random.uniform(*_ERASED_FRACTION_RANGE, (count, 2))
        box_sizes *= random.integers(0, 2, (count, 1))
        corners = random.uniform(0, image_size - box_sizes)
        erased_boxes = np.stack([corners, corners + box_sizes], axis=1)
    augmented: jax.Array = _warp_images(
        images, matrices, shifts, erased_boxes, is_bilinear=has_rotation
    )
    return augmented


@partial(jax.jit, static_argnames="is_bilinear")
def _warp_images(
    images: jax.Array, matrices: jax.Array, shifts: jax.Array, boxes: jax.Array, is_bilinear: bool
) -> jax.Array:
    """out[p] = image[matrix (p - centre) + centre + shift], or the channel's mean in the box."""
    rows, columns = jnp.indices(images.shape[1:3], jnp.float32)
    centre = (jnp.array(images.shape[1:3]) - 1) / 2

    def warp_channel(
        channel: jax.Array, matrix: jax.Array, shift: jax.Array, box: jax.Array
    ) -> jax.Array:
        y, x = rows - centre[0], columns - centre[1]
        source = [matrix[i, 0] * y + matrix[i, 1] * x + centre[i] + shift[i] for i in (0, 1)]
        warped = map_coordinates(channel, source, order=int(is_bilinear), mode="nearest")
        (top, left), (bottom, right) = box
        is_erased = (rows >= top) & (rows < bottom) & (columns >= left) & (columns < right)
        return jnp.where(is_erased, channel.mean(), warped)

    warp_image = jax.vmap(warp_channel, in_axes=(-1, None, None, None), out_axes=-1)
    return jax.vmap(warp_image)(images.astype(jnp.float32), matrices, shifts, boxes)
