"""The digest and the thumbnail of each image, which deduplication compares."""

import hashlib

import numpy as np

from convolt.data.dataset import Array

_CHUNK_SIZE = 2048


class ImageSignatures:
    """A few hundred bytes for each image, regardless of its size."""

    def __init__(self, count: int, shape: tuple[int, ...]) -> None:
        height, width, channels = shape
        edge_length = 14 if channels == 1 else 8
        self._row_weights = _build_averaging_matrix(height, edge_length)
        self._column_weights = np.kron(
            _build_averaging_matrix(width, edge_length).T, np.eye(channels, dtype=np.float32)
        )
        self.grid = min(edge_length, height), min(edge_length, width), channels
        self.digests = np.zeros(count, "V16")
        self.thumbnails = np.zeros((count, np.prod(self.grid)), np.uint8)

    def add_images(self, start: int, images: Array) -> None:
        rows = slice(start, start + len(images))
        self.digests[rows] = [hashlib.sha256(image.tobytes()).digest()[:16] for image in images]
        matrices = images.reshape(*images.shape[:2], -1).astype(np.float32)
        downsampled = self._row_weights @ matrices @ self._column_weights
        self.thumbnails[rows] = np.rint(downsampled.reshape(len(images), -1))

    def keep_rows(self, rows: Array) -> None:
        """Keep only the ascending `rows`. They are compacted in place, to bound peak memory."""
        self.digests, kept = self.digests[rows], self.thumbnails[: len(rows)]
        for source, destination in zip(
            split_into_chunks(rows), split_into_chunks(kept), strict=True
        ):
            destination[:] = self.thumbnails[source]
        self.thumbnails = kept


def split_into_chunks(array: Array) -> list[Array]:
    return np.array_split(array, 1 + len(array) // _CHUNK_SIZE)


def _build_averaging_matrix(length: int, max_output_length: int) -> Array:
    """The box filter that downsamples `length` pixels."""
    # Weights by overlap are symmetric, so a flipped image has the flipped thumbnail.
    edges = np.linspace(0, length, min(max_output_length, length) + 1)[:, np.newaxis]
    weights = np.diff((edges - np.arange(length)).clip(0, 1), axis=0)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)
