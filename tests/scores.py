"""Independent answers for comparisons of rows, and scans in small pieces."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import cosine_similarity

from support import small_tiles
from tilerank.pipelines.similarity import tiling
from tilerank.storage.commit import records

METRICS = ["dot", "cosine", "correlation", "covariance", "euclidean"]


def exact(x, y, metric):
    x, y = (np.asarray(side, float) for side in (x, x if y is None else y))
    if metric in ("correlation", "covariance"):
        return (np.cov if metric == "covariance" else np.corrcoef)(x, y)[: len(x), len(x) :]
    return {"dot": np.inner, "cosine": cosine_similarity, "euclidean": cdist}[metric](x, y)


def assert_scores(found, x, y, metric):
    """Distances to 64 ε of themselves; the others to (2√d + 4) ε of the product of the norms."""
    wanted, eps = exact(x, y, metric), float(np.finfo(found.dtype).eps)
    assert found.shape == wanted.shape
    bound = 64 * eps * wanted
    if metric != "euclidean":
        own = (exact(s, s, metric).diagonal() for s in (x, x if y is None else y))
        bound = (2 * np.sqrt(x.shape[1]) + 4) * eps * np.sqrt(np.outer(*own))
    assert (np.abs(found - wanted) <= bound).all()


def ranked(scores, k, metric, leaves_out=False):
    """By a stable sort of the whole matrix, which puts NaN last."""
    order = np.argsort(scores if metric == "euclidean" else -scores, axis=1, kind="stable")
    if leaves_out:
        order = order[order != np.arange(len(order))[:, None]].reshape(len(order), -1)
    return order[:, :k], np.take_along_axis(scores, order[:, :k], 1)


@contextmanager
def small_scans(side=16, tile=48, capacity=200, piece=64):
    """Blocks of `side`, tiles of `tile` and room for few pairs, so that small inputs take many."""

    def tiles(blocks, k):
        return {(tile, tile)}

    with (
        small_tiles(),
        mock.patch.object(tiling, "_SIDES", (side,)),
        mock.patch.object(tiling, "_NARROWEST", side),
        mock.patch.object(tiling, "_PIECE", piece),
        mock.patch.object(tiling, "_CAPACITIES", (capacity,)),
        mock.patch.object(tiling, "_tiles", tiles),
        mock.patch.object(records, "STRETCH", 50),
    ):
        yield
