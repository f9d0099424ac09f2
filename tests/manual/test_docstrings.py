"""Every public call has a docstring in NumPy's style, with an example that runs."""

import doctest
import inspect
import re

import numpy as np
import pytest

import tilerank as tr
from support import need_model
from tilerank.findings import Findings
from tilerank.pipelines.linalg.factor import BlockCholesky
from tilerank.pipelines.linalg.results import PCA
from tilerank.pipelines.similarity.maps import SimilarityMap

EXPORTED = [getattr(module, name) for module in (tr, tr.linalg) for name in module.__all__]
CLASSES = [tr.Matrix, tr.BLLR, tr.Plan, tr.Report, BlockCholesky, PCA, SimilarityMap, Findings]
MEMBERS = [member for c in CLASSES for name, member in inspect.getmembers(c) if name[0] != "_"]
CALLS = list(dict.fromkeys(filter(inspect.isfunction, EXPORTED + MEMBERS)))


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.__qualname__)
def test_a_call_describes_its_parameters_and_its_result(call):
    sections = re.split(r"\n(\w+)\n-+\n", inspect.getdoc(call))
    named = dict(zip(sections[1::2], sections[2::2], strict=True))
    described = re.findall(r"\w+", " ".join(re.findall(r"(?m)^\S.*", named.get("Parameters", ""))))
    assert sorted(described) == sorted(inspect.signature(call).parameters.keys() - {"self"})
    assert {"Returns", "Examples"} <= named.keys()


def test_every_property_is_described():
    assert all(each.__doc__ for each in MEMBERS if isinstance(each, property))


@pytest.mark.parametrize("thing", [tr, *CLASSES[:4], *CALLS], ids=lambda thing: thing.__name__)
def test_the_example_runs(thing, here):
    if thing is tr.evaluate_model:
        need_model("sentence-transformers/all-MiniLM-L6-v2")
    known = {"np": np, "tr": tr}
    test = doctest.DocTestParser().get_doctest(thing.__doc__, known, thing.__name__, None, None)
    outcome = doctest.DocTestRunner().run(test)
    assert outcome.attempted
    assert not outcome.failed
