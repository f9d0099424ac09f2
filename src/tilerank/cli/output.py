"""What commands print."""

import json
import re
from contextvars import ContextVar
from typing import Any, Protocol

import click

is_mere_summary = ContextVar("tilerank_summary", default=False)
"""Whether the command's result is a file or a job, so that losing what it prints is no failure."""


class Result(Protocol):
    def to_dict(self) -> dict[str, Any]: ...


def show(result: Result, as_json: bool) -> None:
    click.echo(json.dumps(result.to_dict(), indent=2) if as_json else str(result))


def show_saved(matrix: Any, as_json: bool) -> None:
    show_report(matrix.report, as_json, shape=matrix.shape, dtype=matrix.dtype.name)


def show_report(report: Any, as_json: bool, **facts: Any) -> None:
    from tilerank.cluster.peak import peak_resident_memory

    facts |= report.to_dict() | {"peak_memory": peak_resident_memory()}
    click.echo(json.dumps(facts, indent=2) if as_json else str(report))


def save_or_plan(
    matrix: Any, output: str | None, as_json: bool, dry_run: bool, overwrite: bool, **options: Any
) -> None:
    if dry_run:
        show(matrix.plan(output, **options), as_json)
    else:
        show_saved(matrix.save(output, overwrite=overwrite, **options), as_json)


def show_written(path: str, as_json: bool) -> None:
    from tilerank.cluster.peak import peak_resident_memory

    facts = {"path": without_secrets(path), "peak_memory": peak_resident_memory()}
    click.echo(json.dumps(facts, indent=2) if as_json else f"Wrote {facts['path']}")


def without_secrets(path: str) -> str:
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", path) if "://" in path else path
