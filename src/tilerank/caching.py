"""`cached_property` as it is from Python 3.12 on.

On 3.11, that of `functools` holds one lock for all instances of a class. One slow call then blocks
every other job, and a child that is forked meanwhile waits for ever.
"""

from typing import TYPE_CHECKING

__all__ = ["cached_property"]

if TYPE_CHECKING:
    from functools import cached_property  # noqa: TID251
else:

    class cached_property:
        """Threads that meet may each compute the value, and all get the first one's."""

        def __init__(self, function):
            self.function, self.__doc__ = function, function.__doc__

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            return vars(instance).setdefault(self.function.__name__, self.function(instance))
