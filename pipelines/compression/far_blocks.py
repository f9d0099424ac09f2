"""The offers of a kernel's far blocks, from their skeletons. Their errors are estimates."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilerank.buffers import Array, Shape
from tilerank.cluster.device import Device
from tilerank.pipelines.compression.candidate_table import CandidateTable
from tilerank.pipelines.compression.rank_candidates import Stack
from tilerank.pipelines.compression.svd import Decomposition
from tilerank.pipelines.kernels.skeletons import Skeletons
from tilerank.storage.stores.bllr import records
from tilerank.storage.stores.bllr.records import Terms


class FarStack(Stack):
    """A stack of far blocks, of which only the small cores between the bases are decomposed."""

    def __init__(
        self,
        skeletons: Skeletons,
        pairs: Sequence[Shape],
        numbers: Array,
        weight: int,
        candidates: CandidateTable,
        device: Device,
    ) -> None:
        loaded = {one: skeletons[one] for one in set(np.ravel(pairs).tolist())}
        self.bases = [(loaded[i].basis, loaded[j].basis) for i, j in pairs]
        cores = np.zeros((len(pairs), *skeletons.ranks[np.array(pairs)].max(axis=0)))
        for core, (i, j) in zip(cores, pairs, strict=True):
            own = skeletons.core(loaded[i], loaded[j])
            core[: len(own), : len(own.T)] = own
        buffers = [*np.empty((3, *cores.shape))]
        super().__init__(cores, numbers, buffers, False, weight, candidates, device)
        self.shape = self.bases[0][0].shape[1], self.bases[0][1].shape[1]
        errors = np.ldexp([skeletons.error(*pair) for pair in pairs], -self.exponents)
        self.unseen = np.square(np.minimum(errors, 1e100))

    def _encoded(self, found: Decomposition, widths: Array) -> tuple[list[bytes], Array]:
        sides = zip(*(self.bases[k] for k in found.which), strict=True)
        u, v = (
            np.stack(
                [own[:, : len(basis)] @ basis for own, basis in zip(vectors, bases, strict=True)]
            )
            for vectors, bases in zip(found.terms[::2], sides, strict=True)
        )
        stored, kept = records.encode_terms(Terms(u, found.terms.s, v), widths)
        changes = np.square(kept.u - u).sum(axis=2) + np.square(kept.v - v).sum(axis=2)
        return stored, found.errors()[:, 1:] + (changes * kept.s**2).cumsum(axis=1)

    def _table(self, which: Array, sizes: Any, errors: Array, exact: bool = False) -> Array:
        return super()._table(which, sizes, errors + self.unseen[which, None], exact)

    def _dense_widths(self, k: int, fixed: int | None, ceiling: float) -> list[int]:
        """Offer no dense form, since a skeleton has at most half of its cluster's points."""
        return []
