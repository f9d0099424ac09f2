"""Build hook: link the top-level source folders into the package for editable installs."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class EditableLinks(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version != "editable":
            return
        for name in ("pipelines", "storage", "cluster"):
            link = Path(self.root, "src", "tilerank", name)
            if not link.is_symlink():
                link.symlink_to(Path("..", "..", name), target_is_directory=True)
