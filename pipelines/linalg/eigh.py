"""Eigenpairs at either end of a Hermitian matrix's spectrum."""

from typing import Any, Unpack

from tilerank.buffers import Array
from tilerank.errors import ArgumentError
from tilerank.pipelines.engine.options import Options, SaveOptions
from tilerank.pipelines.engine.planner import Planner
from tilerank.pipelines.engine.signatures import saves
from tilerank.pipelines.linalg.checks import check_hermitian, matrix_operand, probe_vectors, probes
from tilerank.pipelines.linalg.iteration import Iteration, ResultArrays, largest_entries, phases
from tilerank.pipelines.linalg.krylov import WHICH
from tilerank.pipelines.linalg.results import Eigh
from tilerank.pipelines.matrix import Matrix
from tilerank.storage.fs.paths import Location

_IN_SCIPY = dict(zip(("LA", "SA", "LM"), WHICH, strict=True))


@saves
def eigh(
    K: Any,
    k: int,
    *,
    which: str = "largest",
    tol: float | None = None,
    max_passes: int = 300,
    seed: int = 0,
    dest: Location | None = None,
    overwrite: bool = False,
    **options: Unpack[SaveOptions],
) -> Eigh:
    """k eigenvalues of a symmetric or Hermitian matrix, with their vectors.

    Parameters
    ----------
    K
        Anything that `open` takes. It may be indefinite.
    k
        How many. A repeated value counts as often as it occurs.
    which
        "largest", "smallest" or "magnitude"; or SciPy's names for them, "LA", "SA" and "LM".
    tol
        Each pair has ‖Kv − λv‖ ≤ tol × abs(λ), or as little as rounding allows. By default it is
        1e-5 in single precision and 1e-8 in double.
    max_passes, seed, dest, overwrite
        As for `svd`.
    **options
        `chunks`, `codec`, `memory` and the other options of `Matrix.save`.

    Returns
    -------
    w, V
        A tuple with a `.report`: ndarrays, or with `dest` stored matrices. The most extreme value
        comes first, and the largest entry of each column of V is positive.

    Examples
    --------
    >>> w, V = tr.linalg.eigh(np.diag([1.0, -3.0, 2.0]), k=2, which="magnitude")
    >>> w.round(6)
    array([-3.,  2.])
    """
    if which not in (*WHICH, *_IN_SCIPY):
        raise ArgumentError(f"which={which!r} is unknown. Use {', '.join(map(repr, WHICH))}.")
    matrix = matrix_operand(
        K, parsed := Options.for_saving(dest is not None, **options), square=True
    )
    about = {"kind": "eigh", "k": k, "tol": tol, "seed": seed, "which": _IN_SCIPY.get(which, which)}
    found: Eigh = _EighJob(matrix, max_passes, dest, parsed, **about).result(overwrite)
    return found


class _EighJob(Iteration):
    single_tol = 1e-5, 1e-5

    def rehearse(self, matrix: Matrix, block: Array, planner: Planner) -> None:
        self.planned(planner, probes(matrix, probe_vectors(matrix)))
        for _ in range(2):  # The second pass also counts the memory that the first retains.
            self.planned(planner, [matrix @ block])

    def find(self, matrix: Matrix) -> ResultArrays:
        check_hermitian(matrix, self.compute)
        krylov = self.iterated(lambda q: self.compute(matrix @ q)[0], self.about["which"], False)
        self.record_residuals(krylov, krylov.values)
        krylov.vectors *= phases(largest_entries(krylov.vectors))
        self.facts["values"] = krylov.values.tolist()
        return {"w": (self.rounded(krylov.values), None, None), "V": (krylov.vectors, 0, None)}
