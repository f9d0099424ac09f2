"""Linear algebra on matrices too big for memory, in tiles and under a hard memory limit.

`open` gives a lazy `Matrix`, which has NumPy's operators. Its `compute` and `save` do the work, as
do `linalg.svd`, `top_k`, `compress` and the other calls that take `memory=`. The names exported
here are the public interface, and the sub-packages are not.

Examples
--------
>>> A = tr.random((2000, 1000)).save("A.zarr")
>>> (A @ A.T).save("C.zarr", memory="256MiB").shape
(2000, 2000)
"""

from importlib import import_module
from typing import TYPE_CHECKING

from tilerank.errors import TilerankError

if TYPE_CHECKING:
    from tilerank import linalg
    from tilerank.cluster.doctor import doctor
    from tilerank.cluster.remote.launch import local_cluster
    from tilerank.pipelines.bllr import BLLR
    from tilerank.pipelines.compression.compress import compress
    from tilerank.pipelines.compression.estimate import estimate_compression
    from tilerank.pipelines.convert import convert
    from tilerank.pipelines.display.plot import plot
    from tilerank.pipelines.engine.plan import Plan
    from tilerank.pipelines.engine.report import Report
    from tilerank.pipelines.functions import compute, concatenate, where
    from tilerank.pipelines.inspect.info import info
    from tilerank.pipelines.inspect.status import cancel, status
    from tilerank.pipelines.inspect.verify import verify
    from tilerank.pipelines.kernel_matrix import kernel_matrix
    from tilerank.pipelines.matrix import Matrix
    from tilerank.pipelines.models.interface import compress_model, evaluate_model, load_model
    from tilerank.pipelines.opening import matmul, open
    from tilerank.pipelines.random import random
    from tilerank.pipelines.similarity.maps import similarity_map
    from tilerank.pipelines.similarity.matrix import similarity
    from tilerank.pipelines.similarity.neighbours import top_k
    from tilerank.pipelines.similarity.pairs import similar_pairs

    __version__: str

__all__ = [
    "BLLR",
    "Matrix",
    "Plan",
    "Report",
    "TilerankError",
    "cancel",
    "compress",
    "compress_model",
    "compute",
    "concatenate",
    "convert",
    "doctor",
    "estimate_compression",
    "evaluate_model",
    "info",
    "kernel_matrix",
    "linalg",
    "load_model",
    "local_cluster",
    "matmul",
    "open",
    "plot",
    "random",
    "similar_pairs",
    "similarity",
    "similarity_map",
    "status",
    "top_k",
    "verify",
    "where",
]

# NumPy, SciPy and Dask load on first use, so that `tilerank --help` answers at once.
_HOMES = {
    "BLLR": "pipelines.bllr",
    "Matrix": "pipelines.matrix",
    "Plan": "pipelines.engine.plan",
    "Report": "pipelines.engine.report",
    "cancel": "pipelines.inspect.status",
    "compress": "pipelines.compression.compress",
    **dict.fromkeys(["compute", "concatenate", "where"], "pipelines.functions"),
    "doctor": "cluster.doctor",
    "estimate_compression": "pipelines.compression.estimate",
    "info": "pipelines.inspect.info",
    "local_cluster": "cluster.remote.launch",
    "matmul": "pipelines.opening",
    "open": "pipelines.opening",
    "plot": "pipelines.display.plot",
    "similar_pairs": "pipelines.similarity.pairs",
    "similarity": "pipelines.similarity.matrix",
    "similarity_map": "pipelines.similarity.maps",
    "status": "pipelines.inspect.status",
    "verify": "pipelines.inspect.verify",
    "top_k": "pipelines.similarity.neighbours",
    **dict.fromkeys(
        ["compress_model", "evaluate_model", "load_model"], "pipelines.models.interface"
    ),
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name == "__version__":
            return import_module("importlib.metadata").version("tilerank")
        if name not in __all__:
            raise AttributeError(f"module 'tilerank' has no attribute {name!r}")
        import_module("tilerank.cluster.ulimits").affordable_cores()  # Before BLAS is loaded.
        if name == "linalg":
            return import_module("tilerank.linalg")
        home = _HOMES.get(name, f"pipelines.{name.lower()}")
        return getattr(import_module(f"tilerank.{home}"), name)

    def __dir__():
        return [*__all__, "errors"]
