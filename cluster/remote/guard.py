"""Noticing a script that its own worker processes would run again."""

import ast
import inspect
import multiprocessing
import sys
from pathlib import Path

from tilerank.errors import ClusterError

REMEDY = (
    "Worker processes import the script that starts them, so put its work under "
    '`if __name__ == "__main__":`.'
)


def check_main_guard() -> None:
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        sys.exit(f"tilerank: a worker process ran the script again. {REMEDY}")
    main = sys.modules["__main__"]
    if (script := imported_script()) is None:
        return
    if not Path(script).is_file():  # Such as <stdin>, which a worker would fail to find.
        del main.__file__
        return
    lines, frame, at_top = [], inspect.currentframe(), False
    while frame:
        if frame.f_globals is vars(main):
            lines.append(frame.f_lineno)
            at_top |= frame.f_code.co_name == "<module>"
        frame = frame.f_back
    if at_top and not _under_any_condition(Path(script), lines):
        raise ClusterError(f"{script} starts a cluster as soon as it is imported. {REMEDY}")


def imported_script() -> str | None:
    """The main script, if worker processes import it again."""
    main = sys.modules["__main__"]
    is_package = getattr(main.__spec__, "name", "").rpartition(".")[2] == "__main__"
    return None if is_package else getattr(main, "__file__", None)


def _under_any_condition(script: Path, lines: list[int]) -> bool:
    """Tell whether a line is under any `if` or `match`, which may be the main guard."""
    try:
        tree = ast.parse(script.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return True
    conditions = (node for node in ast.walk(tree) if isinstance(node, ast.If | ast.Match))
    return any(n.lineno <= line <= (n.end_lineno or 0) for n in conditions for line in lines)
