import operator
import pickle
import warnings

import numpy as np
import pytest
import scipy.special
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import tilerank as tr
from support import DTYPES, INTEGERS, run, sample, small_strips, small_tiles
from tilerank.errors import ArgumentError, DoesNotFitError, DTypeError, ShapeError

UFUNCS = sorted(
    {f for f in vars(np).values() if isinstance(f, np.ufunc) and not f.signature} - {np.isnat},
    key=lambda ufunc: ufunc.__name__,
)
A = sample((7, 5))


def stages(matrix, **options):
    return matrix.plan(**options).to_dict()["stages"]


@pytest.mark.parametrize("dtype", ["bool", "int32", "float16", "float32", "complex128"])
def test_every_ufunc_gives_numpys_values_and_dtype(dtype):
    x, y = (abs(sample((4, 3), "int8", seed)).astype(dtype) for seed in (1, 2))
    for ufunc in UFUNCS:
        try:
            with np.errstate(all="ignore"):
                wanted = ufunc(*(x, y)[: ufunc.nin])
        except TypeError:
            with pytest.raises(TypeError):
                ufunc(*(tr.open(x), y)[: ufunc.nin]).compute()
            continue
        found = ufunc(*(tr.open(x), y)[: ufunc.nin])
        found = tr.compute(*found) if ufunc.nout > 1 else [found.compute()]
        for ours, theirs in zip(found, wanted if ufunc.nout > 1 else [wanted], strict=True):
            np.testing.assert_array_equal(ours, theirs, ufunc.__name__, strict=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("number", [True, 2, 2.5, 1j, np.float32(2), np.int64(2), np.array(2.0)])
def test_pythons_numbers_are_weak_and_numpys_are_not(dtype, number):
    values = np.ones((2, 3), dtype)
    for function in (operator.mul, operator.truediv, operator.ge, lambda a, b: b + a):
        assert function(tr.open(values), number).dtype == function(values, number).dtype
    assert tr.where(values, number, values).dtype == np.where(values, number, values).dtype


def test_every_operator_takes_an_array_on_either_side():
    x, y = np.arange(1, 13).reshape(3, 4), np.array([3, 1, 2, 2])
    names = "add sub mul truediv floordiv mod pow lshift rshift and_ or_ xor lt le gt ge eq ne"
    for function in (getattr(operator, name) for name in names.split()):
        found = tr.compute(
            function(tr.open(x), y), function(y, tr.open(x)), function(2, tr.open(x))
        )
        for ours, theirs in zip(
            found, [function(x, y), function(y, x), function(2, x)], strict=True
        ):
            np.testing.assert_array_equal(ours, theirs, strict=True)
    lazy = before = tr.open(x)
    lazy += 1
    assert np.array_equal((-abs(~lazy)).compute(), -abs(~(x + 1)))
    assert np.array_equal(before.compute(), x)


def test_scipys_ufuncs_and_keywords():
    lazy = scipy.special.erf(tr.open(A)) + scipy.special.jv(2, tr.open(A))
    assert np.array_equal(lazy.compute(), scipy.special.erf(A) + scipy.special.jv(2, A))
    small = np.full((2, 2), 100, "int8")
    assert (np.add(tr.open(small), small, dtype="int32").compute() == 200).all()
    assert np.add(tr.open(small), 300, dtype="f4").compute().tolist() == [[400, 400]] * 2
    with pytest.raises(DoesNotFitError):
        small += tr.open([100, 100])
    total = np.ones_like(A)
    total += tr.open(A)
    assert np.array_equal(total, A + 1)
    with pytest.raises(DTypeError, match="no lazy counterpart"):
        np.add.outer(tr.open(A), A)


@given(st.sampled_from(INTEGERS), st.data())
@settings(max_examples=50)
def test_integers_are_exact_or_refused(dtype, data):
    limits = np.iinfo(dtype)
    edges = [limits.min, limits.max, limits.max // 2, 0, 1, 2, -1 * (limits.min < 0)]
    number = st.one_of(st.sampled_from(edges), st.integers(limits.min, limits.max))
    a, b = data.draw(number), data.draw(number)
    cases = [
        *((f, [a, b]) for f in (operator.add, operator.sub, operator.mul)),
        *((f, [a]) for f in (operator.neg, abs)),
        *((f, [a, b % 70]) for f in (operator.pow, operator.lshift)),
        (operator.floordiv, [a, b or 1]),
    ]
    for function, numbers in cases:
        lazy, exact = (
            function(*(tr.open(np.array([1, n], dtype)) for n in numbers))[1],
            function(*numbers),
        )
        if limits.min <= exact <= limits.max:
            assert int(lazy) == exact
        else:
            with pytest.raises(DoesNotFitError, match="astype"):
                lazy.compute()


def test_numbers_and_casts_that_do_not_fit_are_refused():
    small = tr.open(np.array([[1, -1]], "int8"))
    for build in (lambda: small + 300, lambda: tr.where(small > 0, 300, small)):
        with pytest.raises(DoesNotFitError, match="astype"):
            build()
    for values, dtype in ([-1], "uint8"), ([np.nan], "int64"), ([2.0**63], "int64"):
        with pytest.raises(DoesNotFitError, match="does not fit"):
            tr.open(values).astype(dtype).compute()
    with pytest.raises(DoesNotFitError):
        np.lcm(tr.open(np.array([127], "int8")), 2).compute()
    with pytest.raises(ArgumentError, match="astype"):
        (2**small).compute()
    with pytest.raises(DTypeError, match="imaginary"):
        (small * 1j).astype(float)
    assert tr.open([1.9, -1.9]).astype("int8").compute().tolist() == [1, -1]
    assert (small < 300).all().compute()
    assert small.clip(-1000, 0).compute().tolist() == [[0, -1]]


def test_shapes_that_do_not_broadcast_are_refused_at_once():
    with pytest.raises(ShapeError, match=r"\(7, 5\) and \(7,\) do not broadcast.*None"):
        tr.open(A) - tr.open(A).mean(axis=1)


def test_the_report_notes_what_finite_inputs_have_produced(here):
    x = tr.open([[0.0, 1.0], [np.nan, np.inf]])
    assert "divide produced NaN or infinity" in "".join((1 / x).save("a").report.notes)
    assert "gammaln produced" in "".join(scipy.special.gammaln(x).save("b").report.notes)
    assert "astype produced" in "".join((x * 1e300).astype("f4").save("c").report.notes)
    assert "divisor of zero" in "".join((1 // tr.open([0, 1])).save("d").report.notes)
    assert "reduction produced" in "".join(tr.open([1e308] * 2).sum().save("e").report.notes)
    assert not tr.where(x > 0, np.nan, x - x).save("f").report.notes


def test_truth_values_stay_as_released():
    a, b, other = tr.open(A), tr.open(A), tr.open(A.T)
    with pytest.warns(UserWarning, match=r"\.all\(\)\.compute\(\)"):
        found = [a in [b, other, A, a], a in [b, other], bool(a != b), [b, a].index(a)]
    assert found == [True, False, True, 1]
    with warnings.catch_warnings(action="error"):
        for thing in (None, "text", object(), 10**400, ["a"]):
            assert (a == thing) is False
            assert (a != thing) is True
        assert ({a: 1, b: 2}[b], bool(a), bool(a + 1), a.size) == (2, True, True, 35)
        assert (a == b).all().compute()
    for lazy in (a > 0, (a == b) & (a > 0), (a > 0).all(), np.isnan(a)[0]):
        with pytest.raises(ArgumentError, match=r"\.all\(\)\.compute\(\)"):
            bool(lazy)
    with pytest.raises(ShapeError, match="broadcast"):
        (a == other).all()


def test_operands_whose_labels_disagree_are_warned_of(here, caplog):
    (here / "a.csv").write_text("id,x,y\nr,1,2\ns,3,4\n")
    (here / "b.csv").write_text("id,y,x\nr,1,2\ns,3,4\n")
    a, b = tr.open("a.csv"), tr.open("b.csv")
    centred = (a - a.mean(axis=0)).save("centred.zarr")
    assert (centred.row_labels, centred.column_labels) == (["r", "s"], ["x", "y"])
    assert (a.sum(axis=1).row_labels, (a @ a.T + 1).row_labels) == (["r", "s"], None)
    assert tr.matmul(a, b.T[["x", "y"]], labels=True).column_labels == ["r", "s"]
    run("matmul", "a.csv", "a.csv", "--transpose-b", "--labels", "-o", "p.csv")
    assert tr.open("p.csv").column_labels == ["r", "s"]
    assert "disagree" not in caplog.text
    assert (a + b).compute().tolist() == [[2, 4], [6, 8]]
    assert "The labels disagree" in caplog.text


def test_steps_run_inside_a_symmetric_product_and_on_its_tiles(here):
    g = tr.convert(genotypes := sample((60, 900), "int8"), "g.zarr")
    x = tr.where(g == -1, np.nan, g.astype("float32"))
    z = (x - x.mean(axis=0, skipna=True)) / x.std(axis=0, skipna=True)
    z = tr.where(np.isnan(z), 0, z)[keep := np.arange(60) % 7 > 0]
    lazy = z @ z.T / 900
    x = np.where(genotypes == -1, np.nan, genotypes)
    z = np.nan_to_num((x - np.nanmean(x, 0)) / np.nanstd(x, 0))[keep]
    np.testing.assert_allclose(lazy.save("k.zarr").compute(), z @ z.T / 900, atol=1e-5)
    plan = stages(lazy)
    assert [stage["name"] for stage in plan] == ["reduce", "write", "write", "multiply"]
    assert "is stored: it is a row or column" in plan[1]["notes"][0]
    assert "symmetric" in plan[-1]["notes"][1]
    assert "1 elementwise step on each tile" in plan[-1]["notes"][-1]


@pytest.mark.parametrize("inner", [3, 9000])
def test_steps_follow_a_product_whatever_its_split(inner):
    a, b, c = sample((20, inner)), sample((inner, 30), seed=1), sample((20, 30), seed=2)
    lazy = tr.open(a) @ b + c[0] > tr.open(c)
    with small_tiles(8), small_strips():
        assert "on each tile" in stages(lazy)[-1]["notes"][-1]
        assert np.array_equal(lazy.compute(), a @ b + c[0] > c)


def test_what_is_shared_is_computed_once():
    a = tr.open(A)
    assert [s["name"] for s in stages(np.exp(a @ a.T) - (a @ a.T).mean())].count("multiply") == 1
    x = tr.random((40_000, 2000), "float32")
    for scores in (x @ x.T, np.exp(x @ x.T)):
        assert (scores / scores.sum(axis=0)).plan().flops == (x @ x.T).plan().flops
    costly = scipy.special.gammaln(abs(a))
    assert "several passes need it" in str((costly - costly.mean()).plan())
    assert "several passes" not in str((2 * a - (2 * a).mean()).plan())
    assert "after 2 elementwise steps" in str((np.exp(a) * np.exp(a)).sum().plan())
    wanted = scipy.special.gammaln(abs(A))
    np.testing.assert_allclose((costly - costly.mean()).compute(), wanted - wanted.mean())


@pytest.mark.parametrize(
    "step",
    [
        lambda x, k: x * 0.999 + k,
        lambda x, k: np.full((6, 6), k) * 1e-3 + (x + x) / 2,
        lambda x, k: (x + x.T) / 2,
        lambda x, k: x - x.mean(axis=0) / 9 if k % 10 == 0 else x + 1,
        lambda x, k: x + 1 if k % 5 else x[[3, 1, 2, 0, 5, 4]],
        lambda x, k: (x[::-1] + x) / 2,
        lambda x, k: np.tanh(x @ np.eye(6)) if k % 5 == 0 else x + 0.1,
    ],
)
def test_a_loop_may_build_a_thousand_steps(step):
    lazy = tr.open(wanted := sample((6, 6)))
    for k in range(1000):
        lazy, wanted = step(lazy, k), step(wanted, k)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(lazy)).compute(), wanted, atol=1e-9)


def test_many_operands_are_not_all_held_at_once():
    parts = [tr.random((2000, 2000), "float64", seed) for seed in range(100)]
    total = sum(2 * part for part in parts)
    assert total.plan(memory="128MiB").tasks
    wanted = sum(2 * part[:600, :700].compute() for part in parts[:20])
    found = sum(2 * part for part in parts[:20])[:600, :700].compute()
    assert np.array_equal(found, wanted)


def test_a_lazy_matrix_is_a_full_operand(here):
    values = sample((90, 8)) @ sample((8, 70), seed=1)
    a = pickle.loads(pickle.dumps(tr.open(values) * 2))
    lazy, wanted = (a - a.mean(axis=0))[::-1], (2 * values - 2 * values.mean(axis=0))[::-1]
    np.testing.assert_allclose(tr.compress(lazy, "f.bllr", tol=1e-9).compute(), wanted, atol=1e-6)
    np.testing.assert_allclose((tr.open("f.bllr") * 3).sum(axis=1), 3 * wanted.sum(1), atol=1e-5)
    assert np.array_equal(tr.top_k(lazy, k=3)[0], tr.top_k(wanted, k=3)[0])
    np.testing.assert_allclose(
        lazy.as_linear_operator().rmatvec(wanted[:, 0]), wanted[:, 0] @ wanted
    )
    tr.verify((lazy @ lazy.T).save("p.zarr"), lazy, lazy.T)
    tr.plot(lazy, "lazy.png")
    assert (here / "lazy.png").stat().st_size
    assert "elementwise" in lazy._repr_html_()


def test_operands_of_crossed_chunks_are_copied_once(here):
    values = sample((1500, 1500), "f4")
    for name, chunks in {"rows": (10, 1500), "columns": (1500, 10)}.items():
        zarr.create_array(name, data=values, chunks=chunks)
    a, b, mask = tr.open("rows"), tr.open("columns"), values[:, 0] > 0
    found = ((total := a + b) - total.mean(axis=0))[mask].compute(memory="64MiB")
    np.testing.assert_allclose(found, 2 * (values - values.mean(axis=0))[mask], atol=1e-5)


@pytest.mark.parametrize("dtype", ["i1", "f4", "c16"])
def test_shifting_and_scaling_a_stored_matrix_in_place(here, caplog, dtype):
    values, row, column = sample((40, 50), dtype), sample(50, "f4", 1), sample((40, 1), "f4", 2)
    with small_tiles():
        stored = tr.convert(values, "a.zarr")
    assert np.array_equal(
        (2 - (stored - row) / column)[1:, ::3], (2 - (values - row) / column)[1:, ::3]
    )
    assert not caplog.text
    column[30] = 0
    with np.errstate(all="ignore"):
        wanted = (values - row) / column
    np.testing.assert_array_equal(((stored - row) / column).compute(), wanted)
    assert "divide produced NaN or infinity" in caplog.text
