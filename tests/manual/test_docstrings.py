import doctest

import numpy as np
import pytest

import tilerank as tr


@pytest.mark.parametrize("name", ["svd", "pca", "eigh", "lstsq", "cholesky"])
def test_the_examples_run(name, here):
    (test,) = doctest.DocTestFinder().find(getattr(tr.linalg, name), globs={"np": np, "tr": tr})
    outcome = doctest.DocTestRunner().run(test)
    assert outcome.attempted
    assert not outcome.failed
