"""What commands print."""

import json
import re
from contextvars import ContextVar
from typing import Any, Protocol

import click

from tilerank.units import format_size

is_mere_summary = ContextVar("tilerank_summary", default=False)
"""Whether the command's result is a file or a job, so that losing what it prints is no failure."""


class Result(Protocol):
    def to_dict(self) -> dict[str, Any]: ...


def show(result: Result, as_json: bool) -> None:
    click.echo(json.dumps(result.to_dict(), indent=2) if as_json else str(result))


def show_saved(matrix: Any, as_json: bool) -> None:
    show_report(matrix.report, as_json, shape=matrix.shape, dtype=matrix.dtype.name)


def show_report(report: Any, as_json: bool, **facts: Any) -> None:
    from tilerank.cluster.budget import peak_resident_memory

    peak = peak_resident_memory()
    if as_json:
        click.echo(json.dumps(facts | {"peak_memory": peak} | report.to_dict(), indent=2))
    else:
        click.echo(f"{report}\nPeak memory {peak_beside_limit(peak, report.plan)}")


def show_written(path: str, as_json: bool) -> None:
    from tilerank.cluster.budget import peak_resident_memory

    facts = {"path": without_secrets(path), "peak_memory": peak_resident_memory()}
    click.echo(json.dumps(facts, indent=2) if as_json else f"Wrote {facts['path']}")


def without_secrets(path: str) -> str:
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", path) if "://" in path else path


def peak_beside_limit(peak: int, plan: Any) -> str:
    limit = format_size(plan.memory_limit)
    if not plan._resources.remote:
        return f"{format_size(peak)} of {limit}"
    planned = format_size(plan.peak_memory)
    return f"{format_size(peak)} in the driver; each worker was planned for {planned} of {limit}"
