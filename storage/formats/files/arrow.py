"""Arrow's files and streams, Feather, and tables in memory. A batch can only be read whole."""

from __future__ import annotations

import io
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash

from tilerank.storage.formats.files.columnar import Columnar, longest_in_dictionary
from tilerank.storage.formats.files.stream import Stream
from tilerank.storage.fs.paths import Place
from tilerank.storage.stores.json_scan import read_member

Load = Callable[[str, int], Any]
"""A function that loads a column, by name, of a batch, by number."""

_END = b"\xff\xff\xff\xff\0\0\0\0"


def arrow_file(path: Place) -> Columnar:
    return {b"ARRO": _IpcFile, b"FEA1": _Feather1}.get(Stream(path).head(4), _IpcStream)(path)


class _ArrowTable(Columnar):
    format, unit = "Arrow", "a batch"

    def describe(self, schema: Any) -> None:
        self.types = {field.name: field.type for field in schema}
        self.is_ambiguous = len(self.types) < len(schema)
        pandas = bytes(dict(schema.metadata or {}).get(b"pandas", b""))
        found = read_member(
            lambda at: pandas[at.start : at.stop], range(len(pandas)), "index_columns"
        )
        self.pandas_index = list(found or ())

    @abstractmethod
    def loading(self) -> AbstractContextManager[Load]: ...

    @contextmanager
    def opened(self) -> Iterator[_ArrowReader]:
        with self.loading() as load:
            yield _ArrowReader(load)

    def memory_and_nulls(self, names: list[str], nulls_matter: bool) -> tuple[int, bool]:
        """Load the columns to measure them, unless they are flat and nulls do not matter."""
        largest, has_nulls = 8 * max(self.groups, default=0), False
        names = [name for name in names if nulls_matter or pa.types.is_nested(self.types[name])]
        with self.loading() as load:
            for values in (load(name, k) for k in range(len(self.groups)) for name in names):
                largest = max(largest, values.nbytes)
                has_nulls = has_nulls or bool(values.null_count)
        return 3 * largest * bool(self.paths), has_nulls and nulls_matter

    def label_sizes(self, name: str) -> tuple[int, int]:
        with self.loading() as load:
            sizes = [load(name, group).nbytes for group in range(len(self.groups))]
        means = (size // max(1, rows) for size, rows in zip(sizes, self.groups, strict=True))
        return max([1, *means]), max(sizes, default=0) * bool(self.paths)


class _ArrowReader:
    def __init__(self, load: Load) -> None:
        self.load = load

    def batches(self, name: str, group: int, size: int) -> Iterator[Any]:
        values: Any = getattr(column := self.load(name, group), "storage", column)
        return (values[start : start + size] for start in range(0, len(values), size))

    def longest_repeated(self, name: str, group: int) -> int:
        return longest_in_dictionary(self.load(name, group))


class _IpcFile(_ArrowTable):
    """An Arrow file with a footer, such as Feather 2. A batch's columns are read one at a time."""

    def __init__(self, path: Place) -> None:
        super().__init__(path)
        with self.stored() as stored:
            self.describe((file := pa.ipc.open_file(stored)).schema)
            batches = file.num_record_batches
        narrow = min(self.types, key=lambda n: not pa.types.is_primitive(self.types[n]), default="")
        with self.loading() as load:
            self.groups = [len(load(narrow, group)) for group in range(batches * bool(self.types))]

    @contextmanager
    def loading(self) -> Iterator[Load]:
        positions = {name: position for position, name in enumerate(self.types)}

        def load(name: str, group: int) -> Any:
            options = pa.ipc.IpcReadOptions(included_fields=[positions[name]], use_threads=False)
            return _checked(pa.ipc.open_file(stored, options=options).get_batch(group).column(0))

        with self.stored() as stored:
            yield load


class _IpcStream(_ArrowTable):
    """An Arrow stream, as in Hugging Face's datasets. It has no footer, so a pass finds batches."""

    def __init__(self, path: Place) -> None:
        super().__init__(path)
        self.groups, self.ends, self.largest = [], list[int](), 0
        with self.stored() as stored:
            self.describe((reader := pa.ipc.open_stream(stored)).schema)
            for batch in reader:
                self.groups.append(len(batch))
                self.ends.append(stored.tell())
                self.largest = max(self.largest, batch.nbytes)
            stored.seek(max(0, stored.tell() - len(_END)))
            if stored.read() != _END:
                raise EOFError("it is cut short")
            stored.seek(start := 0)
            while self.ends and pa.ipc.read_message(stored).type != "record batch":
                start = stored.tell()  # The schema and the dictionaries come first.
            self.ends.insert(0, start)

    def memory_and_nulls(self, names: list[str], nulls_matter: bool) -> tuple[int, bool]:
        return 4 * self.largest + 2 * self.ends[0], super().memory_and_nulls(names, nulls_matter)[1]

    @contextmanager
    def loading(self) -> Iterator[Load]:
        @lru_cache(1)
        def batch(group: int) -> Any:
            joined = io.BytesIO()
            for start, stop in (0, self.ends[0]), self.ends[group : group + 2]:
                stored.seek(start)
                joined.write(stored.read(stop - start))
            return pa.ipc.open_stream(joined.getbuffer()).read_next_batch()

        with self.stored() as stored:
            yield lambda name, group: _checked(batch(group).column(name))


class _Feather1(_ArrowTable):
    """A Feather 1 file, which has a single batch."""

    def __init__(self, path: Place) -> None:
        from pyarrow import feather

        super().__init__(path)
        with self.stored() as stored:  # A map loads nothing, and only the schema is kept.
            table = feather.read_table(
                str(path) if isinstance(path, Path) else stored, memory_map=True
            )
        self.describe(table.schema)
        self.groups = [len(table)]

    @contextmanager
    def loading(self) -> Iterator[Load]:
        from pyarrow import feather

        with self.stored() as stored:
            yield lambda name, _: _checked(feather.read_table(stored, [name])[0].combine_chunks())


class InMemory(_ArrowTable):
    def __init__(self, table: Any) -> None:
        super().__init__(None)
        self.held = table.to_batches() if isinstance(table, pa.Table) else [table]
        self.describe(table.schema)
        self.groups = [len(batch) for batch in self.held]

    def loading(self) -> AbstractContextManager[Load]:
        return nullcontext(lambda name, group: self.held[group].column(name))

    def identity(self) -> str | None:
        hasher = xxhash.xxh3_128(ascii((self.types, self.groups)).encode())
        for column in (column for batch in self.held for column in batch.columns):
            for buffer in [b"%d" % column.offset, *filter(None, column.buffers())]:
                hasher.update(memoryview(buffer))
        return hasher.hexdigest()


def _checked(values: Any) -> Any:
    """Validate an array, since Arrow's compiled code trusts a file's offsets and indices."""
    values.validate(full=True)
    return values
