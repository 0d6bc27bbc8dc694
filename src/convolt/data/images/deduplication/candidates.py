"""Find identical images, and candidates for recompressed, resized or reoriented copies."""

from collections.abc import Iterator

import numpy as np

from convolt.data.dataset import Array
from convolt.data.images.deduplication.pixel_comparison import ORIENTATIONS, orient_image
from convolt.data.images.signatures import split_into_chunks

# Distances are between thumbnails scaled to unit contrast, so 0.06 is a correlation of 0.998.
MAX_DISTANCE = 0.06
# From a fixed camera all images are similar, so a duplicate must be close relative to its class.
MAX_RELATIVE_DISTANCE = 0.15
_SEARCHED_DIMENSIONS = 16
_NEIGHBOUR_COUNT = 4


def find_identical_pairs(digests: Array) -> Array:
    """Each repeated row, paired with the first row that has its digest."""
    _, first, group_ids = np.unique(digests, return_index=True, return_inverse=True)
    copies = np.flatnonzero(first[group_ids] != np.arange(len(digests)))
    return np.stack([first[group_ids[copies]], copies], axis=1)


def find_similar_pairs(
    digests: Array, thumbnails: Array, grid: tuple[int, int, int], strata: Array
) -> tuple[Array, Array]:
    """Pairs of rows, nearest first, and the orientation that maps each first row to its second.

    `grid` is the (height, width, channels) of a thumbnail.
    """
    rows = np.sort(np.unique(digests, return_index=True)[1])
    cells = np.arange(thumbnails.shape[1]).reshape(grid)
    oriented = (orient_image(cells, index) for index in range(len(ORIENTATIONS)))
    permutations = np.array([order.ravel() for order in oriented if order.shape == grid])
    radius = _compute_search_radii(thumbnails, strata)
    matches, distances = [], []
    for orientation, pairs in _find_candidate_pairs(thumbnails, rows, permutations):
        first = _compute_descriptors(thumbnails[pairs[:, 0]][:, permutations[orientation]])
        distance = np.linalg.norm(first - _compute_descriptors(thumbnails[pairs[:, 1]]), axis=1)
        is_near = distance < radius[pairs].min(axis=1)
        matches.append(np.insert(pairs[is_near], 2, orientation, axis=1))
        distances.append(distance[is_near])
    ranked = np.concatenate(matches)[np.argsort(np.concatenate(distances), kind="stable")]
    # A pair is found from both of its rows, the second time with the inverse orientation.
    inverses = (permutations[:, None] == np.argsort(permutations)).all(axis=2).argmax(axis=0)
    is_reversed = ranked[:, 0] > ranked[:, 1]
    ranked[is_reversed, :2] = ranked[is_reversed, 1::-1]
    ranked[is_reversed, 2] = inverses[ranked[is_reversed, 2]]
    ranked = ranked[np.sort(np.unique(ranked, axis=0, return_index=True)[1])]
    return ranked[:, :2], ranked[:, 2]


def _find_candidate_pairs(
    thumbnails: Array, rows: Array, permutations: Array
) -> Iterator[tuple[int, Array]]:
    """Each of `rows`, in each orientation, paired with its nearest neighbours in range."""
    from scipy.spatial import KDTree

    axes = _compute_principal_axes(thumbnails[rows[:: 1 + len(rows) // 1024]])
    points = np.empty((len(rows), axes.shape[1]))
    for chunk, projected in zip(split_into_chunks(rows), split_into_chunks(points), strict=True):
        projected[:] = _compute_descriptors(thumbnails[chunk]) @ axes
    # Median splits and small leaves would take longer to build, and no less to search.
    tree = KDTree(points, leafsize=32, balanced_tree=False)
    # Querying in the tree's order gives consecutive searches cache locality.
    for query_indices in split_into_chunks(tree.indices):
        descriptors = _compute_descriptors(thumbnails[rows[query_indices]])
        for orientation, permutation in enumerate(permutations):
            # Permuting the axes is cheaper than permuting the descriptors. Brightness stays last.
            queries = descriptors @ axes[np.append(np.argsort(permutation), -1)]
            # For speed, other orientations are exact only within a third of `MAX_DISTANCE`.
            count, epsilon = (2, 2) if orientation else (1 + _NEIGHBOUR_COUNT, 0)
            _, neighbours = tree.query(
                queries, count, epsilon, distance_upper_bound=MAX_DISTANCE, workers=-1
            )
            index, rank = np.nonzero(
                (neighbours < tree.n) & (neighbours != query_indices[:, np.newaxis])
            )
            yield (
                orientation,
                rows[np.stack([query_indices[index], neighbours[index, rank]], axis=1)],
            )


def _compute_principal_axes(thumbnails: Array) -> Array:
    """A projection onto these axes only shortens distances, so no near pair is missed."""
    descriptors = _compute_descriptors(thumbnails)
    descriptors -= descriptors.mean(axis=0)
    return np.asarray(np.linalg.eigh(descriptors.T @ descriptors)[1][:, -_SEARCHED_DIMENSIONS:])


def _compute_search_radii(thumbnails: Array, strata: Array) -> Array:
    radius = np.full(len(strata), MAX_DISTANCE)
    for stratum in np.unique(strata):
        rows = np.flatnonzero(strata == stratum)
        if len(rows) >= 4:
            sample = rows[:: 1 + len(rows) // 256]
            # A fixed offset could pair each image with its copy, if the copies were appended.
            sample = np.random.default_rng(0).permutation(sample)
            median_distance = np.median(_compute_distances(thumbnails, sample, np.roll(sample, 1)))
            radius[rows] = min(MAX_DISTANCE, MAX_RELATIVE_DISTANCE * float(median_distance))
    return radius


def _compute_distances(thumbnails: Array, first: Array, second: Array) -> Array:
    difference = _compute_descriptors(thumbnails[first]) - _compute_descriptors(thumbnails[second])
    return np.asarray(np.linalg.norm(difference, axis=1))


def _compute_descriptors(thumbnails: Array) -> Array:
    """The contrast-normalized pixels, and a small brightness term to separate uniform images."""
    values = thumbnails.astype(np.float32)
    brightness = values.mean(axis=1, keepdims=True)
    contrast = values.std(axis=1, keepdims=True) + 2
    pattern = (values - brightness) / (contrast * values.shape[1] ** 0.5)
    return np.concatenate([pattern, 0.05 * brightness / contrast.clip(None, 32) / 8], axis=1)
