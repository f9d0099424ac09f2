"""Data, independent answers and instruments that several test modules use."""

import re
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from textwrap import dedent
from unittest import mock

import numpy as np
import pytest

from tilerank.pipelines.algebra import blocks, fused, reduction
from tilerank.pipelines.engine import costs
from tilerank.pipelines.product import in_place
from tilerank.pipelines.product.tiling import GemmTiler
from tilerank.storage.commit import checkpoints
from tilerank.storage.commit.journal import Journal
from tilerank.storage.core import grid

FLOATS = ["float16", "float32", "float64", "complex64", "complex128"]
INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
DTYPES = [*FLOATS, *INTEGERS, "bool"]
COMMAND = [sys.executable, "-m", "tilerank"]
DOUBLES = Path(__file__).with_name("doubles")


@cache
def has_real_gpu():
    script = "import cupy; assert cupy.cuda.runtime.getDeviceCount()"
    return not subprocess.run([sys.executable, "-c", script], capture_output=True).returncode


def need_cupy_on_host():
    if has_real_gpu() or not Path(sys.prefix, "real-cupy/cupy").is_dir():
        pytest.skip("it needs CuPy unpacked, as `make test` leaves it, and no real GPU")


def sample(shape, dtype="float64", seed=0):
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.1
    if dtype.kind in "iu":
        return rng.integers(-3 if dtype.kind == "i" else 0, 4, shape).astype(dtype)
    values = rng.standard_normal(shape)
    return (values + 1j * rng.standard_normal(shape) if dtype.kind == "c" else values).astype(dtype)


def assert_product(found, *factors, dtype=None):
    """Exact for integers. For floats, within (2√k + 2) ε |A||B| and one rounding of the result."""
    dtype = np.dtype(dtype or np.result_type(*factors))
    assert found.dtype == dtype
    wide = {"b": bool, "i": object, "u": object}.get(dtype.kind, np.result_type(dtype, "f8"))
    exact, scale = factors[0].astype(wide), np.abs(factors[0].astype(complex))
    for factor in factors[1:]:
        exact, scale = exact @ factor.astype(wide), scale @ np.abs(factor.astype(complex))
    assert found.shape == np.shape(exact)
    if dtype.kind in "biu":
        assert np.array_equal(found.astype(wide), exact)
        return
    terms = sum(2 * np.sqrt(len(factor)) + 2 for factor in factors[1:])
    accumulator, stored = np.finfo(np.result_type(dtype, "f4")), np.finfo(dtype)
    bound = terms * float(accumulator.eps) * scale + float(stored.eps) / 2 * np.abs(exact)
    assert (np.abs(found - exact) <= bound + float(stored.smallest_subnormal)).all()


@contextmanager
def small_tiles(side=16, most=2):
    """Chunks of `side` and tiles of `most` chunks, so that small matrices take many tasks."""

    def edge(length, itemsize):
        return max(1, min(length, side))

    with (
        mock.patch.object(grid, "chunk_edge", edge),
        mock.patch.object(costs, "chunk_edge", edge),
        mock.patch.object(grid, "CHUNK_BYTES", 0),
        mock.patch.object(in_place, "LONGEST", 0),
        mock.patch.object(costs, "_multiples", lambda length, chunk: {most * chunk}),
        mock.patch.object(costs, "_parts", return_value=set()),
    ):
        yield


@contextmanager
def small_strips(block=48, strip=12):
    """Blocks and strips of so many entries, and a task of a reduction for each block."""
    with (
        mock.patch.object(blocks, "BLOCK", block),
        mock.patch.object(fused, "STRIP", strip),
        mock.patch.object(reduction, "SHORTEST_TASK", 0),
    ):
        yield


@contextmanager
def interrupted_after(tiles, error=KeyboardInterrupt, journal=Journal):
    """Let that many tiles be written, then fail. Yields the list of their receipts."""
    write, written, turns = journal.write, [], iter(range(10**9))

    def failing(*arguments):
        if next(turns) >= tiles:
            raise error
        written.append(write(*arguments))
        return written[-1]

    with mock.patch.object(journal, "write", failing), pytest.raises(BaseException) as caught:  # noqa: PT011
        yield written
    assert isinstance(caught.value, (KeyboardInterrupt, OSError))


def rebuild(path):
    """W′ in double precision, by the function in the format's specification."""
    page = (Path(__file__).parents[1] / "docs/format.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], names := {})
    return names["rebuild"](path)


def relative_error(found, wanted):
    """In the Frobenius norm, at any magnitude."""
    found, wanted = (np.array(a, complex, order="C").view(float) for a in (found, wanted))
    exponent = np.frexp(np.abs(wanted).max())[1]
    found, wanted = np.ldexp(found, -exponent), np.ldexp(wanted, -exponent)
    return np.linalg.norm(found - wanted) / (np.linalg.norm(wanted) or 1)


def with_spectrum(shape, values, dtype="float64", seed=0):
    u, v = (
        np.linalg.qr(sample((n, len(values)), np.result_type(dtype, "f8"), seed + k))[0]
        for k, n in enumerate(shape)
    )
    return ((u * values) @ v.T).astype(dtype)


def covariance(n, seed=0):
    """Points of the unit square, and exp(−distance / 0.1) at them."""
    points = np.random.default_rng(seed).random((n, 2))
    return points, np.exp(-np.linalg.norm(points[:, None] - points, axis=2) / 0.1)


def smooth(rows, cols):
    """Blocks of every kind: dense near the diagonal, of low rank further out, and zero."""
    gap = np.abs(np.linspace(0, 1, rows)[:, None] - np.linspace(0, 1, cols) + 1e-3)
    return np.exp(-40 * gap) * np.log(gap)


def bytes_on_disk(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def run(*arguments, status=0):
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def in_fresh_process(script):
    """What a script prints."""
    done = subprocess.run([sys.executable, "-c", dedent(script)], capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return done.stdout


def names(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


def contents(folder):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def stages(plan):
    return plan.to_dict()["stages"]


@contextmanager
def checkpoint_after_every_slab(depth=32):
    def sides(tiler, longest, *_):
        return np.array([min(depth, longest)])

    with (
        mock.patch.object(GemmTiler, "_sides", sides),
        mock.patch.multiple(checkpoints, INTERVAL=0, SPACING=0),
    ):
        yield


@contextmanager
def interrupted_after_checkpoints(number):
    save, turns = checkpoints.Checkpoint.save, iter(range(1, 10**9))

    def failing(*arguments):
        save(*arguments)
        if next(turns) >= number:
            raise KeyboardInterrupt

    with (
        mock.patch.object(checkpoints.Checkpoint, "save", failing),
        pytest.raises(KeyboardInterrupt),
    ):
        yield


@contextmanager
def restored_terms():
    """Yields a list of the terms that each task takes from a checkpoint."""
    restore, found = checkpoints.Checkpoint.restore, []

    def watched(*arguments):
        found.append(done := restore(*arguments))
        return done

    with mock.patch.object(checkpoints.Checkpoint, "restore", watched):
        yield found


def commands():
    """Every command of the program, by the words that call it."""
    from tilerank.cli.commands import tilerank

    found = dict(tilerank.commands)
    return found | {f"model {name}": each for name, each in found.pop("model").commands.items()}


def need_model(name):
    from transformers import AutoConfig

    try:
        AutoConfig.from_pretrained(name)
    except OSError:
        pytest.skip("the Hugging Face hub cannot be reached")
