"""What checkpoints cost a product, and what a kill loses.

    python benchmarks/resuming.py [CASE ...] [--rounds 3] [--folder DIR]

Each round kills a job and resumes it. The most that a kill can lose is the longest time from one
checkpoint of a task to the end of its next. The operands are generated as they are read.
`small` shortens the interval, and so has no targets.
"""

import json
import os
import signal
import statistics
import subprocess
import sys
import time
from functools import partial
from unittest import mock

from product import main
from targets import judge

import tilerank as tr
from tilerank.storage.commit import checkpoints


def operands(side, inner):
    return tr.random((side, inner), "f4", 1), tr.random((inner, side), "f4", 2)


def job(side, inner, memory, interval, out, last):
    """Prints a line for each checkpoint, and kills itself in the last one of any task."""
    save, restore, tasks = checkpoints.Checkpoint.save, checkpoints.Checkpoint.restore, {}

    def restoring(checkpoint, state):
        start = time.monotonic()
        if terms := restore(checkpoint, state):
            os.write(1, f"{json.dumps({'restored': time.monotonic() - start})}\n".encode())
        tasks[id(checkpoint)] = [time.monotonic()]
        return terms

    def saving(checkpoint, *arguments):
        start, ends = time.monotonic(), tasks[id(checkpoint)]
        save(checkpoint, *arguments)
        ends.append(time.monotonic())
        line = {"worked": start - ends[-2], "wrote": ends[-1] - start}
        os.write(1, f"{json.dumps(line)}\n".encode())
        if len(ends) > last:
            os.kill(os.getpid(), signal.SIGKILL)

    checkpoints.INTERVAL = interval
    with mock.patch.multiple(checkpoints.Checkpoint, save=saving, restore=restoring):
        tr.matmul(*operands(side, inner)).save(out, memory=memory, progress=False)


def killed(side, inner, memory, interval, bench):
    def lines(out, last):
        arguments = json.dumps([side, inner, memory, interval, str(out), last])
        done = subprocess.run(
            [sys.executable, __file__, "--job", arguments], stdout=subprocess.PIPE
        )
        assert done.returncode == -signal.SIGKILL, "The job ended before it was killed."
        return [json.loads(line) for line in done.stdout.splitlines()]

    saves, restores = [], []
    for number in range(bench.rounds):
        out = bench.folder / f"{number}.zarr"
        saves += lines(out, 2)
        before = tr.status(out).checkpoints
        restores += [line["restored"] for line in lines(out, 1) if "restored" in line]
        assert sum(tr.status(out).checkpoints) > sum(before) > 0
    worked, wrote = ([line[name] for line in saves] for name in ("worked", "wrote"))
    is_real = interval == checkpoints.INTERVAL
    judge("seconds to write a checkpoint", statistics.median(wrote))
    judge("seconds to restore one", statistics.median(restores))
    share = 100 * sum(wrote) / (sum(worked) + sum(wrote))
    judge("percent of the time in checkpoints", share, most=2 if is_real else None)
    lost = max(map(sum, zip(worked, wrote, strict=True)))
    judge("most seconds that a kill loses", lost, most=180 if is_real else None)


CASES = {
    "small": partial(killed, 4096, 10**7, "256MiB", 5),
    "long-inner": partial(killed, 4096, 10**8, "1GiB", checkpoints.INTERVAL),
    "square": partial(killed, 30_000, 10**6, "4GiB", checkpoints.INTERVAL),
}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        job(*json.loads(sys.argv[2]))
    else:
        main(CASES, __doc__)
