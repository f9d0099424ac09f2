"""The base of the results that only hold facts, such as that of `info`."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True, repr=False)
class Findings:
    def to_dict(self) -> dict[str, Any]:
        """Give the facts in types that JSON can hold.

        Returns
        -------
        dict
            The attributes by name.

        Examples
        --------
        >>> tr.info(np.ones((3, 2))).to_dict()["shape"]
        (3, 2)
        """
        return asdict(self)
