"""`tilerank demo`: the main job from start to finish, in a temporary folder."""

import json
from typing import Any

import click

import tilerank as tr
from tilerank.cluster.peak import peak_resident_memory
from tilerank.pipelines.engine.options import Options
from tilerank.storage.fs.temporary import temporary_folder
from tilerank.units import MiB, format_flops, format_shape, format_size

_SHAPE = (8192, 8192)


def run_demo(options: Any, as_json: bool) -> None:
    parsed = Options.parse(**options)
    limit = options["memory"] = parsed.limits.memory or 256 * MiB

    def say(text: object) -> None:
        if not as_json:
            click.echo(text)

    with temporary_folder(parsed.scratch) as folder:
        a, b = (tr.random(_SHAPE, seed=seed) for seed in (1, 2))
        say(
            f"Two {format_shape(_SHAPE)} float32 matrices, {format_size(a.nbytes + b.nbytes)} "
            f"together, under a memory limit of {format_size(limit)}.\n"
        )
        a, b = a.save(folder / "A.zarr", **options), b.save(folder / "B.zarr", **options)
        say(f"\n{(a @ b).plan(**options)}\n")
        report = (a @ b).save(folder / "C.zarr", **options).report
        checked = tr.verify(folder / "C.zarr", a, b, **options)
    assert report is not None
    peak = peak_resident_memory()
    say(
        f"\nChecked      {checked.checksums} checksums, and a random probe of A @ B: correct\n"
        f"Speed        {format_flops(report.flops / report.seconds)}/s, {report.seconds:.1f} s "
        "with reading and durable writing\n"
        f"Peak memory  {report._memory}\n"
        "The temporary files have been removed."
    )
    if as_json:
        click.echo(json.dumps({"ok": True, **report.to_dict(), "peak_memory": peak}, indent=2))
