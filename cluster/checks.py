"""Check each kernel of a device against NumPy, on a tiny input."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from tilerank.buffers import Array
from tilerank.cluster.device import Device, Processor
from tilerank.cluster.gpu.processor import Gpu

Check = Callable[[Device], tuple[Array, Array]]
"""A check returns the device's result and the expected one."""


def failures(processor: Processor) -> dict[str, str]:
    return {name: problem for name, problem in run_checks(processor).items() if problem}


def run_checks(processor: Processor) -> dict[str, str]:
    """Return the problem that each kernel has, or an empty string if it passes."""
    checks: dict[str, Check] = {"copies": _copies, "the test for overflow": _finite}
    for dtype in ("float32", "float64", "complex64", "complex128"):
        checks |= {f"{dtype} products": partial(_products, dtype)}
    for dtype in ("float64", "complex128"):
        checks |= {f"{dtype} QR": partial(_qr, dtype), f"{dtype} SVD": partial(_svd, dtype)}
        checks |= {f"{dtype} updates of QR": partial(_qr_update, dtype)}
    found = {name: _problem(processor, check) for name, check in checks.items()}
    if isinstance(processor, Gpu):
        found["float16 products"] = _problem(processor, partial(_products, "float16"))
        loose = replace(processor, tf32=True)
        found["TF32 products"] = _problem(loose, partial(_products, "float32"), 2e-3)
    return found


def _problem(processor: Processor, check: Check, tolerance: float = 0) -> str:
    def work() -> tuple[Array, Array]:
        with processor.task(1) as device:
            return check(device)

    try:
        found, wanted = processor.run(work)
    except Exception as error:  # Whatever a broken driver or library raises.
        return f"{type(error).__name__}: {error}".rstrip(". \n")
    allowed = tolerance or (1e-5 if np.finfo(found.dtype).bits == 32 else 1e-12)
    error_found = np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
    return "" if error_found <= allowed else f"it differs from NumPy by {error_found:.1g}"


def _sample(dtype: str, *shape: int) -> Array:
    values = np.random.default_rng(shape).standard_normal((2, *shape))
    drawn: Array = values[0] + 1j * values[1] if "complex" in dtype else values[0]
    return drawn.astype(dtype)


def _copies(device: Device) -> tuple[Array, Array]:
    values, wanted = _sample("float32", 5, 7), np.zeros((9, 12), np.float32)
    matrix, wanted[2:7, 3:10] = device.zeros(wanted.shape, wanted.dtype), values
    device.fence()
    with device.filling(matrix[2:7, 3:10]) as host:
        host[...] = values
    with device.reading(matrix[1:, 2:]) as host:
        return host.copy(), wanted[1:, 2:]


def _finite(device: Device) -> tuple[Array, Array]:
    matrices = np.ones((3, 4, 5))
    matrices[1, 2, 3], matrices[2, 0, 4] = np.inf, np.nan
    found = [device.surely_finite(device.upload(matrix)) for matrix in matrices]
    return np.array(found, float), np.array([1.0, 0, 0])


def _products(dtype: str, device: Device) -> tuple[Array, Array]:
    """Check `gemm` into windows and `syrk`, with operands in both memory orders."""
    a, b = _sample(dtype, 24, 40), _sample(dtype, 40, 32)
    total = device.zeros((32, 32), np.result_type(dtype, np.float32))
    for pair in ((a, b), (np.asfortranarray(a), np.asfortranarray(b))):
        left, right = map(device.upload, pair)
        device.gemm(left, right, total[:24])
        device.gemm(right.T, left.T, total[:, 8:])
        device.syrk(right, total)
    a, b = a.astype(complex), b.astype(complex)
    wanted = b.T @ b
    wanted[:24] += a @ b
    wanted[:, 8:] += (a @ b).T
    return np.triu(device.download(total)), np.triu(2 * wanted)


def _qr(dtype: str, device: Device) -> tuple[Array, Array]:
    stack = _sample(dtype, 3, 40, 6)
    q = device.orthonormal(resident := device.upload(stack))
    projected = device.download(q @ (q.conj().mT @ resident))
    norms = np.square(np.abs(stack)).sum(axis=(1, 2))
    return projected / device.squared_norms(resident)[:, None, None], stack / norms[:, None, None]


def _qr_update(dtype: str, device: Device) -> tuple[Array, Array]:
    rows = _sample(dtype, 40, 8)
    device.update_qr(top := np.zeros((6, 8), dtype, "F"), np.array(rows, order="F"))
    return top[:, :6].conj().T @ top, rows[:, :6].conj().T @ rows


def _svd(dtype: str, device: Device) -> tuple[Array, Array]:
    """Check the SVD of a thin stack, and of a matrix that is large enough for cuSOLVER."""
    found, wanted = [], []
    for stack in (_sample(dtype, 3, 6, 40), _sample(dtype, 1, 132, 130)):
        u, s, v = map(device.download, device.svd(device.upload(stack)))
        found += [((u * s[:, None]) @ v).ravel(), s.ravel()]
        wanted += [stack.ravel(), np.linalg.svd(stack, compute_uv=False).ravel()]
    return np.concatenate(found), np.concatenate(wanted)
