"""A sparse result, from plan to the three vectors of CSR: computed into memory, or saved."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np

from tilerank.buffers import Array, DType
from tilerank.caching import cached_property
from tilerank.errors import MemoryLimitError
from tilerank.pipelines.engine import costs
from tilerank.pipelines.engine.copying import plan_copy
from tilerank.pipelines.engine.counting import Counted, plan_count
from tilerank.pipelines.engine.expression import Expression, digest
from tilerank.pipelines.engine.job import JobContext
from tilerank.pipelines.engine.operation import labels_memory
from tilerank.pipelines.engine.options import Options
from tilerank.pipelines.engine.plan import Plan
from tilerank.pipelines.engine.planner import Planner
from tilerank.pipelines.engine.report import Report
from tilerank.pipelines.engine.results import Saving, allocated
from tilerank.pipelines.engine.resuming import commit
from tilerank.pipelines.engine.runner import Filling
from tilerank.pipelines.engine.stage import Stage, Target
from tilerank.storage.commit.workspace import Record
from tilerank.storage.core.node import View, substituted
from tilerank.storage.core.source import ReadProfile, Source
from tilerank.storage.fs.paths import Place
from tilerank.storage.sparse import band
from tilerank.storage.sparse.arrays import no_entries
from tilerank.storage.sparse.source import band_memory, most_entries, sparse
from tilerank.storage.stores.sparse import write_sparse
from tilerank.units import format_shape

_TRIED = 2**26
"""The most entries that the first plan provides for, since they have not been counted yet."""


def computed_csr(expression: Expression, options: Options) -> Any:
    from scipy.sparse import csr_array

    job, target = JobContext(options, expression), Target(expression.dtype, "memory")
    counted = job.plan(partial(_planned, expression, target))
    with job.temporary():
        stages = _counted_copies(job, counted, target).values()
        vectors = {stage: allocated(View.of(stage.outputs[0])) for stage in stages}
        job.run(into={stage: Filling(v) for stage, v in vectors.items()})
    return csr_array(tuple(vector.ravel() for vector in vectors.values()), expression.shape)


@dataclass
class SparseSaving(Saving):
    @cached_property
    def counted(self) -> Counted:
        def attempt(planner: Planner) -> Counted:
            counted = _planned(self.expression, self.target, planner)
            axes = range(2 * self.keeps_labels)
            planner.reserve(max((labels_memory(self.expression, a) for a in axes), default=0))
            return counted

        return self.job.plan(attempt, self.destination.path if self.destination else None)

    @property
    def plan(self) -> Plan:
        shape = format_shape(self.counted.shape)  # This makes the planner.
        return self.job.planner.plan(f"a sparse {shape} result")

    def save(self, overwrite: bool) -> Report:
        destination, target = self.destination, self.target
        assert destination is not None
        options = digest("sparse", target.codec, self.keeps_labels)
        asked = Record(options, list(self.expression.shape), target.dtype.name)

        def prepare() -> Callable[[], Place]:
            return partial(self._store, self.counted)

        ran = commit(self.job, destination, overwrite, asked, prepare)
        return self.job.report(destination.path, self.plan, ran)

    def _store(self, counted: Counted) -> Place:
        folder, manifests = self.job.publish(_counted_copies(self.job, counted, self.target))
        write_sparse(folder, counted.shape, manifests, [self.labels(0), self.labels(1)])
        return folder.path


def _planned(expression: Expression, target: Target, planner: Planner) -> Counted:
    """Add the stages that count the entries, and check that copying those would fit."""
    window = no_entries(expression.shape, expression.dtype)
    if expression.size:
        window = planner.by_rows(planner.readable(expression))
    counting, counted = plan_count(window, planner.free())
    planner.add(counting)
    _copies(counted, min(_TRIED, most_entries(window)), target, trial := planner.fork())
    planner.peak = trial.peak
    return counted


def _counted_copies(job: JobContext, counted: Counted, target: Target) -> dict[str, Stage]:
    job.run(window := View.of(counted))
    entries = int(cast(Counted, substituted(window, job.runner.finished).base).marks[-1, 1])
    try:
        return _copies(counted, entries, target, job.planner)
    except costs.NoRoomError:
        raise MemoryLimitError(
            f"The list of the chunks of {entries:,} entries does not fit the memory limit. Raise "
            "memory= (--memory)."
        ) from None


def _copies(counted: Counted, entries: int, target: Target, planner: Planner) -> dict[str, Stage]:
    """SciPy has no half precision, and wants offsets and indices of one type."""
    values = np.dtype("f4") if target.dtype == np.float16 else target.dtype
    index = np.dtype("i4" if max(entries, *counted.shape) < 2**31 else "i8")
    vectors = {
        "data": (_Entries(counted, entries, counted.dtype, 2), values),
        "indices": (_Entries(counted, entries, index, 1), index),
        "indptr": (_Offsets(counted, counted.shape[0] + 1, index, 0), index),
    }
    stages = {}
    for name, (vector, dtype) in vectors.items():
        chunks = max(1, min(2 * band.SIZE, vector.shape[0])), 1
        own = replace(target, dtype=dtype, ndim=1, chunks=chunks)
        stage = plan_copy(f"write {name}", View.of(vector), own, planner.free())
        stages[name] = replace(stage, takes_entries=True)
        planner.add(stages[name])
    return stages


class _Entries(Source):
    """The columns or the values of the entries, which are parts 1 and 2 of their triplets."""

    def __init__(self, counted: Counted, length: int, dtype: DType, part: int) -> None:
        self.children, self.shape, self.dtype = (View.of(counted),), (length, 1), dtype
        self.name, self.key, self.part = counted.name, object(), part
        window = counted.children[0]
        own, seconds = window.base.profile, most_entries(window) * sparse(window).entry_seconds
        self.profile = ReadProfile(
            *((1, 1), (max(1, length), 1), 0, own.memory + band_memory(most_entries(window), 32)),
            retained=own.retained,
            request_seconds=5e-3,
            byte_seconds=seconds / max(1, length * dtype.itemsize),
            library=own.library,
        )

    def identity(self) -> str:
        return f"{type(self).__name__} {self.part} {self.dtype}"

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        assert rows.step == 1
        done = 0
        for values in self._values(cast(Counted, self.children[0].base), rows):
            out[done : (done := done + len(values)), 0] = values
        if done != len(rows):
            raise self.changed()

    def _values(self, counted: Counted, span: range) -> Iterator[Array]:
        return (triplets[self.part] for triplets in counted.between(span.start, span.stop))


class _Offsets(_Entries):
    def _values(self, counted: Counted, span: range) -> Iterator[Array]:
        mark = int(counted.marks[:, 0].searchsorted(span.start, "right")) - 1
        row, total = span.start, int(counted.marks[mark, 1])
        for position, each in counted.following(mark):
            if row < each.top:
                yield np.broadcast_to(position, min(each.top, span.stop) - row)
            first, last = max(row, each.top), min(each.stop, span.stop)
            yield each.indptr[first - each.top : max(0, last - each.top)] + np.int64(position)
            row, total = max(row, last), position + len(each.data)
            if row == span.stop:
                return
        yield np.broadcast_to(total, span.stop - row)
