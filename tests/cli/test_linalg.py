import json
from pathlib import Path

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
    assert f"singular values  {exact[0]:.6g}, " in done.stdout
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


def test_a_kernel_from_a_table_of_points():
    points, b = covariance(300)[0], sample(300)
    rows = "".join(f"p{n},{x!r},{y!r},7\n" for n, (x, y) in enumerate(points.tolist()))
    Path("points.csv").write_text("name,x,y,height\n" + rows)
    np.save("b.npy", b)
    flags = "points.csv --columns x,y --kernel matern --nu 2.5 --length-scale 0.2,0.1 --nugget 0.01"
    k = tr.kernel_matrix(points, "matern", nu=2.5, length_scale=[0.2, 0.1], nugget=0.01).compute()
    found = json.loads(command(f"cholesky {flags} -o k.chol --tol 1e-7 --json").stdout)
    assert found["logdet"] == pytest.approx(np.linalg.slogdet(k)[1], abs=found["logdet_error"])
    assert "measured" in command("solve k.chol b.npy -o x.npy --rtol 1e-10").stdout
    assert_allclose(k @ np.load("x.npy"), b, atol=1e-8)
    command(f"compress {flags} -o f.bllr --tol 1e-8 --proxy")
    assert_allclose(tr.open("f.bllr"), k, atol=1e-6)
    command("cholesky f.bllr -o f.chol --tol 1e-6 --nugget 1")
    command("solve f.chol b.npy -o y.npy")
    assert_allclose(np.load("y.npy"), np.linalg.solve(k + np.eye(300), b), atol=1e-5)
    assert "--kernel" in command("compress f.bllr -o g.bllr --tol 0.1 --nugget 1", status=2).stderr
