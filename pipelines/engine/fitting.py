"""A plan under the memory limits, or a refusal that names the smallest that would do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from tilerank.cluster.budget import Resources
from tilerank.errors import MemoryLimitError
from tilerank.pipelines.engine import costs
from tilerank.pipelines.engine.expression import Expression, sources
from tilerank.pipelines.engine.label_check import comparing_memory
from tilerank.pipelines.engine.planner import Planner
from tilerank.units import MiB, format_size

Planned = TypeVar("Planned")

_BOUNDLESS = 2**70


def plan_within_limit(
    attempt: Callable[[Planner], Planned],
    expressions: Sequence[Expression],
    resources: Resources,
    driver: Resources | None,
    advice: str = "",
) -> Planned:
    """What `attempt` plans under the limit, or a refusal with the smallest limit that would do."""

    def under(limit: int, on_card: int) -> Planned | None:
        gpu = resources.gpu and replace(resources.gpu, limit=on_card)
        here = driver and replace(driver, limit=limit, gpu=driver.gpu and gpu)
        planner = Planner(replace(resources, limit=limit, gpu=gpu), here)
        with suppress(costs.NoRoomError):  # Then the labels are not compared.
            if comparing:
                planner.reserve(comparing)
        try:
            return attempt(planner)
        except costs.NoRoomError:
            return None

    comparing = comparing_memory(*expressions)
    on_card = resources.gpu.limit if resources.gpu else 0
    if planned := under(resources.limit, on_card):
        return planned
    if on_card and under(resources.limit, _BOUNDLESS):
        least = _least_mebibytes(partial(under, resources.limit), on_card)
        raise MemoryLimitError(
            f"This job does not fit {format_size(on_card)} of GPU memory. The smallest limit that "
            f"would do is {least}MiB: pass gpu_memory='{least}MiB' (--gpu-memory {least}MiB), if "
            f"the card has that much free.{advice}"
        )
    least = _least_mebibytes(lambda limit: under(limit, _BOUNDLESS), resources.limit)
    raise MemoryLimitError(_refusal(expressions, resources, least) + advice)


def _least_mebibytes(admits: Callable[[int], object], refused: int) -> int:
    low = refused // MiB
    high = max(64, 2 * low)
    while not admits(high * MiB):
        assert high * MiB < _BOUNDLESS, "no amount of memory admits a plan"
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if admits(middle * MiB) else (middle, high)
    return high


def _refusal(expressions: Sequence[Expression], resources: Resources, mebibytes: int) -> str:
    profile = max((source.profile for source in sources(*expressions)), key=lambda p: p.memory)
    cause = ""
    if profile.unit and profile.memory > mebibytes * MiB // 4:
        cause = (
            f" Reading {profile.unit} takes {format_size(profile.memory)} and cannot be divided; "
            "if that is too much, store it in smaller pieces."
        )
    where = f"--memory {mebibytes}MiB"
    if resources.remote:
        where = "and workers with that much, or with fewer threads"
    return (
        f"This job does not fit a memory limit of {format_size(resources.limit)}. The smallest "
        f"limit that would do is {mebibytes}MiB: pass memory='{mebibytes}MiB' ({where}).{cause}"
    )
