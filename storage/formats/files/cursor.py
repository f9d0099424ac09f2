"""Any part of a sequence that can only be produced from front to back."""

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import Any


class Cursor:
    """Random access to a generator's output, which restarts the generator to go backwards.

    It stays where the last visit ended, so visits in order cost one pass. A copy starts anew.
    """

    def __init__(self, produce: Callable[[int], Iterator[Any]], marks: Sequence[int] = (0,)):
        """`produce(k)` yields pieces that can be sliced, from position `marks[k]` on."""
        self.produce, self.marks, self.lock = produce, marks, threading.Lock()
        self.state: tuple[int, Any, Iterator[Any]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Cursor, (self.produce, self.marks)

    def visit(self, start: int, stop: int, take: Callable[[int, Any], object]) -> int:
        """Call `take(position, piece)` over a range.

        Return `stop`, or the end if that is sooner.
        """
        with self.lock:
            mark = bisect_right(self.marks, start) - 1
            state, self.state = self.state, None  # After a failure, there is none.
            if not state or start < state[0] or self.marks[mark] > state[0] + len(state[1]):
                state = self.marks[mark], (), self.produce(mark)
            position, piece, pieces = state
            while piece is not None:
                if (first := max(start, position)) < min(stop, position + len(piece)):
                    take(first, piece[first - position : stop - position])
                if position + len(piece) >= stop:
                    self.state = position, piece, pieces
                    return stop
                position, piece = position + len(piece), next(pieces, None)
            return position
