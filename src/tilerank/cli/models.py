"""`tilerank model`."""

from typing import Any

import click

import tilerank as tr
from tilerank.cli.help import Group, command
from tilerank.cli.output import show, show_report
from tilerank.cli.shared import (
    device_option,
    json_option,
    output_option,
    overwrite_option,
    quiet_option,
    runs_work,
)


@command("model compress distilbert/distilgpt2 --calibration text.txt --bits 5.5 -o gpt.bllr")
@click.argument("name")
@output_option("DEST", "The compressed model: a path such as bert.bllr.")
@click.option("--calibration", metavar="PATH", help="Typical inputs: a text file or image folder.")
@click.option("--bits", type=float, help="For a language model: the bits a parameter, such as 5.5.")
@click.option(
    "--reduce", type=float, help="Or the share of the bytes to remove by rank.  [default: 0.3]"
)
@click.option(
    "--reduce-flops",
    type=float,
    help="The share of the arithmetic to remove.  [default: a little more]",
)
@click.option(
    "--blocks", type=int, metavar="N", help="Force N × N blocks.  [default: by measurement]"
)
@click.option("--int8", is_flag=True, help="Also round the weights to 8 bits.")
@overwrite_option
@runs_work
def compress(name: str, output: str, as_json: bool, options: Any, **choices: Any) -> None:
    """Compress the model of a Hugging Face NAME, or of a folder."""
    show_report(tr.compress_model(name, output, **choices, **options), as_json)


@command("model evaluate gpt.bllr --data text.txt")
@click.argument("path")
@click.option(
    "--data",
    required=True,
    metavar="PATH",
    help="A text file or image folder, with or without labels.",
)
@click.option(
    "--original", metavar="NAME", help="The original.  [default: the one that was compressed]"
)
@click.option("--samples", type=int, metavar="N", help="Take only the first N samples.")
@device_option
@quiet_option
@json_option
def evaluate(path: str, quiet: bool, as_json: bool, **choices: Any) -> None:
    """Compare its size, speed and answers with the original's."""
    show(tr.evaluate_model(path, **choices, progress=not quiet), as_json)


@click.group(cls=Group, sections={"Commands": [compress, evaluate]})
def model() -> None:
    """Compress a trained network, or evaluate the result."""
