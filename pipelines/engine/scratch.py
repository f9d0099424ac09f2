"""The folders of a job's outputs: their names, what an earlier run left, and their removal."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from tilerank.pipelines.engine.expression import digest, fingerprint
from tilerank.pipelines.engine.stage import Stage
from tilerank.storage.commit.journal import CHUNKS, RECEIPTS
from tilerank.storage.core.node import Node
from tilerank.storage.core.read_log import READS
from tilerank.storage.fs.folder import LocalFolder
from tilerank.storage.fs.remote.url import Url


@dataclass
class Scratch:
    place: Callable[[str, bool], LocalFolder | Url]
    """The folder of a name, given whether it is to be published."""
    names: dict[Node, str | None] | None = None
    """Of the inputs and of the outputs so far, if the job can be resumed."""
    earlier: set[LocalFolder | Url] = field(default_factory=set)
    """What an earlier run began."""
    claimed: set[LocalFolder | Url] = field(default_factory=set)
    seen: Counter[str] = field(default_factory=Counter)

    def claim(self, content: object, is_result: bool = False) -> LocalFolder | Url:
        """A folder named after all that decides its content, so that no two plans' work mixes."""
        self.seen[name := digest(content)] += 1
        self.claimed.add(folder := self.place(f"{name}{self.seen[name]}", is_result))
        return folder

    def folders(self, stage: Stage, is_result: bool) -> list[LocalFolder | Url]:
        """A matrix is named without its tiles and panels, so it can resume under another limit."""
        if self.names is None:
            return [self.claim(None, is_result) for _ in stage.outputs]
        folders = [self.claim(content, is_result) for content in self._contents(stage)]
        self.names.update(zip(stage.outputs, (f.path.name for f in folders), strict=True))
        return folders

    def next_folder(self, stage: Stage) -> LocalFolder | Url:
        """The one that `folders` would give a stage of parts."""
        name = digest(self._contents(stage)[0])
        return self.place(f"{name}{self.seen[name] + 1}", False)

    def _contents(self, stage: Stage) -> list[object]:
        operands = [(fingerprint(o.window, self.names or {}), o.cell) for o in stage.operands]
        layout = stage.tiling if stage.target.kind == "parts" else stage.layout
        content = stage.signature, operands, layout, stage.triangle
        return [(content, inner) for inner in stage.tiling.inner]

    def sweep(self) -> bool:
        """Remove what an earlier run began and this one has no use for. Says if there was any.

        What is left of a deleted intermediate stays, since a recalled answer may rest on it.
        """
        for folder in (stale := {f for f in self.earlier - self.claimed if f.names() != [READS]}):
            folder.remove()
        self.earlier -= stale
        return bool(stale)


def empty_out(folders: Iterable[LocalFolder | Url]) -> None:
    """Delete outputs. What their tasks read stays on record, for a rerun to check."""
    for folder in folders:
        (folder / RECEIPTS).remove()
        (folder / CHUNKS if READS in folder.names() else folder).remove()
