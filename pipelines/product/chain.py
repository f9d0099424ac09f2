"""The order in which to multiply `A @ B @ C`."""

from functools import lru_cache
from typing import TypeAlias

from tilerank.pipelines.engine.expression import Expression

Chain: TypeAlias = "tuple[Expression, ...]"

LONGEST = 32
_STORING = 100
"""Multiply-adds that take as long as writing one entry of an intermediate and reading it back."""


def transposed(chain: Chain) -> Chain:
    return tuple(factor.T for factor in reversed(chain))


def last_product(chain: Chain) -> tuple[Chain, Chain]:
    """The two sides of the outermost product in the cheapest order.

    This is the classic matrix-chain recurrence, except that a side which repeats the other, or
    is its transpose, is computed once.
    """
    flipped, end = transposed(chain), len(chain)

    @lru_cache(None)
    def best(start: int, stop: int) -> tuple[float, int]:
        options = []
        for middle in range(stop - 1, start, -1):  # Ties go to the left-to-right order.
            left, right = chain[start:middle], chain[middle:stop]
            symmetric = left == flipped[end - stop : end - middle]
            rows, inner, cols = left[0].shape[0], right[0].shape[0], right[-1].shape[1]
            cost = rows * cols * (inner / (2 if symmetric else 1) + _STORING)
            cost += best(start, middle)[0]
            cost += 0 if symmetric or left == right else best(middle, stop)[0]
            options.append((cost, middle))
        return min(options, key=lambda option: option[0], default=(0.0, start))

    middle = best(0, end)[1]
    return chain[:middle], chain[middle:]
