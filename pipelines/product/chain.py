"""The order in which to multiply `A @ B @ C`."""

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
    best = {(start, start + 1): (0.0, start) for start in range(end)}

    def option(start: int, middle: int, stop: int) -> tuple[float, int]:
        left, right = chain[start:middle], chain[middle:stop]
        symmetric = left == flipped[end - stop : end - middle]
        rows, inner, cols = left[0].shape[0], right[0].shape[0], right[-1].shape[1]
        cost = rows * cols * (inner / (2 if symmetric else 1) + _STORING)
        cost += best[start, middle][0]
        cost += 0 if symmetric or left == right else best[middle, stop][0]
        return cost, middle

    for stop in range(2, end + 1):
        for start in reversed(range(stop - 1)):
            # Ties go to the left-to-right order.
            options = (option(start, middle, stop) for middle in range(stop - 1, start, -1))
            best[start, stop] = min(options, key=lambda each: each[0])
    middle = best[0, end][1]
    return chain[:middle], chain[middle:]
