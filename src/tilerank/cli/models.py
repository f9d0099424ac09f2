"""`tilerank model`."""

from typing import Any

import click

import tilerank as tr
from tilerank.cli.output import show, show_report
from tilerank.cli.shared import (
    device_option,
    json_option,
    overwrite_option,
    quiet_option,
    runs_work,
)


@click.group()
def model() -> None:
    """Compress a trained network, and compare it with the original."""


@model.command()
@click.argument("name")
@click.option("-o", "--output", required=True, metavar="DEST", help="A path such as bert.bllr.")
@click.option("--calibration", metavar="PATH", help="Typical inputs: a text file or image folder.")
@click.option("--bits", type=float, help="For a language model: the bits a parameter, such as 5.5.")
@click.option(
    "--reduce", type=float, help="Or the share of the bytes to remove by rank.  [default: 0.3]"
)
@click.option("--reduce-flops", type=float, help="That of the arithmetic.  [default: a bit more]")
@click.option(
    "--blocks", type=int, metavar="N", help="Force N × N blocks.  [default: by measurement]"
)
@click.option("--int8", is_flag=True, help="Also round the weights to 8 bits.")
@overwrite_option
@runs_work
def compress(name: str, output: str, as_json: bool, options: Any, **choices: Any) -> None:
    """Compress the model of a Hugging Face NAME, or of a folder."""
    show_report(tr.compress_model(name, output, **choices, **options), as_json)


@model.command()
@click.argument("path")
@click.option(
    "--data",
    required=True,
    metavar="PATH",
    help="A text file or image folder, with or without labels.",
)
@click.option("--original", metavar="NAME", help="[default: the one that was compressed]")
@click.option("--samples", type=int, metavar="N", help="Take only the first N.")
@device_option
@quiet_option
@json_option
def evaluate(path: str, quiet: bool, as_json: bool, **choices: Any) -> None:
    """Compare bytes, memory, latency, answers and score with the original's."""
    show(tr.evaluate_model(path, **choices, progress=not quiet), as_json)
