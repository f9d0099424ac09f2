import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tilerank as tr
from support import covariance, run, sample

pytestmark = pytest.mark.usefixtures("here")


def command(line, status=0):
    return run(*line.split(), status=status)


def test_decompositions():
    np.savetxt("k.csv", k := covariance(120)[1], delimiter=",")
    exact = np.linalg.eigvalsh(k)[::-1]
    done = run("svd", "k.csv", "-o", "svd.zarr", "-k", 3)
    assert f"singular values: {exact[0]:.6g}, " in done.stdout
    assert "3 of 3 have converged" in done.stderr
    run("convert", "svd.zarr", "--key", "s", "s.npy")
    assert_allclose(np.load("s.npy"), exact[:3])
    found = json.loads(command("eigh k.csv -o e.zarr -k 2 --which smallest --json").stdout)
    assert_allclose(found["values"], exact[:-3:-1])
    assert max(found["residuals"]) <= found["tol"]
    command("pca k.csv -o p.zarr -k 2 --scale")
    assert_allclose(tr.open("p.zarr").scale, k.std(axis=0))
    run("plot", "p.zarr", "-o", "p.png")
    assert "components, scores" in command("matmul p.zarr k.csv -o c.zarr", status=2).stderr
    assert "--max-passes" in command("svd k.csv -o s -k 3 --max-passes 1", status=1).stderr


def test_solving():
    np.save("k.npy", k := covariance(50)[1])
    np.save("b.npy", b := sample(50))
    logdet = np.linalg.slogdet(k)[1]
    assert f"Log-determinant {logdet:.6f}"[:-1] in run("cholesky", "k.npy", "-o", "k.chol").stdout
    command("solve k.chol b.npy -o x.npy")
    assert_allclose(np.load("x.npy"), np.linalg.solve(k, b))
    command("lstsq k.npy b.npy -o x.txt --ridge 2")
    assert_allclose(np.loadtxt("x.txt"), np.linalg.solve(k @ k + 2 * np.eye(50), k @ b))
    assert "tilerank cholesky" in command("solve k.npy b.npy -o y.npy", status=2).stderr
