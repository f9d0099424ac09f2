"""What svd, pca and eigh return, and what `open` makes of their stores."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilerank.buffers import Array
from tilerank.errors import ShapeError
from tilerank.pipelines.engine.report import Report
from tilerank.pipelines.engine.signatures import lazy_call
from tilerank.pipelines.linalg.checks import working_dtype
from tilerank.pipelines.matrix import Matrix
from tilerank.pipelines.operands import lazy, multiplied
from tilerank.storage.core.view import View
from tilerank.storage.stores.group import Group
from tilerank.storage.stores.native import NativeSource
from tilerank.units import count, format_shape

MEANINGS = {"svd": "singular values", "pca": "shares of the variance", "eigh": "eigenvalues"}
_SHOWN = 6


@dataclass(frozen=True, repr=False)
class IterationReport(Report):
    kind: str
    tol: float
    passes: int
    """The number of passes of the iteration, including those of earlier runs."""
    residuals: list[float]
    """The residual of each triplet or pair, divided by the largest value."""
    values: list[float]

    @property
    def _results(self) -> dict[str, str]:
        shown = [f"{value:.6g}" for value in self.values]
        shown[_SHOWN - 1 : -1] = ["..."] * (len(shown) > _SHOWN)
        return {
            MEANINGS[self.kind]: ", ".join(shown),
            "iteration": f"{count(self.passes, 'pass')} to tol={self.tol:.2g}, with residuals "
            f"of at most {max(self.residuals):.2g} of the largest value",
        }


class _Triplets(NamedTuple):
    U: Any
    s: Any
    Vt: Any


class SVD(_Triplets):
    """`U, s, Vt`, with A ≈ `(U * s) @ Vt`."""

    report: IterationReport | None = None


class _Pairs(NamedTuple):
    w: Any
    V: Any


class Eigh(_Pairs):
    """`w, V`, with `K @ V` ≈ `V * w`."""

    report: IterationReport | None = None


@dataclass(repr=False, eq=False)
class PCA:
    """Principal components. The two matrices have labels, and the vectors are ndarrays."""

    components: Matrix
    """A row of unit length for each component."""
    scores: Matrix
    """The coordinates of the operand's rows."""
    explained_variance: Array
    explained_variance_ratio: Array
    mean: Array
    scale: Array
    """What each column was divided by."""
    report: IterationReport | None = None

    @lazy_call
    def transform(self, B: Any) -> Matrix:
        """Give other rows their scores on these components.

        Parameters
        ----------
        B
            Anything that `open` takes, with the same columns in the same order.

        Returns
        -------
        Matrix
            The lazy scores, with the labels of the rows.

        Examples
        --------
        >>> p = tr.linalg.pca([[0.0, 0.0], [3.0, 4.0], [6.0, 8.0]], k=1)
        >>> p.transform([[9.0, 12.0]]).compute().round(6)
        array([[10.]])
        """
        if (rows := Matrix._of(lazy(B))).shape[-1:] != self.mean.shape:
            raise ShapeError(
                f"The components have {count(len(self.mean), 'column')}, and these rows have shape "
                f"{rows.shape}. Give the same columns, in the same order."
            )
        standard = standardised(rows, self.mean, self.scale)
        return Matrix._of(multiplied(standard, self.components.conj().T, labels=True))

    def __repr__(self) -> str:
        k, shape = len(self.components), format_shape((len(self.scores), len(self.mean)))
        share = f"{self.explained_variance_ratio.sum():.1%} of the variance"
        return f"<tilerank PCA of {shape}: {count(k, 'component')}, with {share}>"


def standardised(matrix: Matrix, mean: Array, scale: Array, spread: Array | float = 0) -> Matrix:
    """Return (matrix − mean) / scale, lazily.

    The mean is rounded to the working precision, and the remainder is subtracted too if it matters
    beside the columns' `spread`.
    """
    dtype = working_dtype(matrix.dtype)
    dtype = np.result_type(dtype, np.complex64) if mean.dtype.kind == "c" else dtype
    found: Matrix = matrix - (rounded := mean.astype(dtype))
    if (abs(rest := mean - rounded) > np.finfo(dtype).eps * spread).any():
        found = found - rest.astype(dtype)
    return found / scale.astype(np.finfo(dtype).dtype) if (scale != 1).any() else found


RESULTS: dict[str, Any] = {"svd": SVD, "pca": PCA, "eigh": Eigh}


def stored_result(group: Group) -> Any:
    """Open a stored decomposition. The vectors of a `PCA` are read now, and all else stays lazy."""
    kind, parts = group.fields["kind"], dict[str, Any]()
    for name, array in group.members.items():
        source = NativeSource(array.folder, array.manifest, (array.folder.path,))
        part = Matrix(View.of(source), array.manifest.layout.ndim)
        parts[name] = part._values() if kind == "pca" and part.ndim == 1 else part
    return RESULTS[kind](**parts)
