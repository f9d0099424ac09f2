"""Run every benchmark, and print each target beside its figure.

    python benchmarks/targets.py [BENCHMARK ...] [--rounds N] [--model-data DIR]

The networks need --model-data; models.py says what that holds, and language.py what else it needs.
The GPU's run where CuPy is installed, and `full_size` only if it is named.
"""

import argparse
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

USUAL = ["product", "memory", "algebra", "inputs", "linalg", "gaussian", "compression"]
USUAL += ["cluster", "files", "similarity"]


def judge(what, figure, least=None, most=None):
    """Print a figure, and any target for it in the form that `main` collects."""
    verdict = ""
    if least is not None or most is not None:
        is_met = figure >= least if most is None else figure <= most
        target = f"at least {least:g}" if most is None else f"at most {most:g}"
        verdict = f"  (target {target}: {'met' if is_met else 'SHORT'})"
    print(f"  {what}: {figure:.4g}{verdict}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("benchmarks", nargs="*", metavar="BENCHMARK", help="NAME or NAME:CASE,CASE")
    parser.add_argument("--rounds", metavar="N", help="fewer are quicker, and noisier")
    parser.add_argument("--model-data", metavar="DIR")
    arguments, rows, failed = parser.parse_args(), [], []
    usual = (
        USUAL
        + ["models", "language"] * bool(arguments.model_data)
        + ["gpu"] * bool(find_spec("cupy"))
    )
    for name, _, cases in (given.partition(":") for given in arguments.benchmarks or usual):
        command = [sys.executable, "-u", Path(__file__).with_name(f"{name}.py")]
        if name == "models":
            command += ["--data", arguments.model_data or ""]
        elif arguments.rounds:
            command += ["--rounds", arguments.rounds]
        command += filter(None, cases.split(","))
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as running:
            for line in running.stdout:
                print(line, end="", flush=True)
                if heading := re.match(r"([\w-]+)(:|$)", line):
                    case = heading[1]
                if found := re.match(r" +(.*): (\S+)  \(target (.*): (\w+)\)", line):
                    rows.append((f"{name} {case}", *found.groups()))
        failed += [name] * bool(running.returncode)
    rows.insert(0, ("case", "what", "figure", "target", ""))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print("", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), sep="\n")
    sys.exit(f"These did not finish: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
