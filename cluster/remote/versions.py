"""Which release of tilerank each worker has."""

from importlib import metadata
from typing import Any


def poll_versions(client: Any) -> tuple[str, list[str], dict[str, Any]]:
    """Return our version, the workers that have it, and the version or error of each other worker.

    Workers run only a function of the standard library, which works with any release or none.
    """
    ours = metadata.version("tilerank")
    answers = client.run(metadata.version, "tilerank", on_error="return")
    others = {address: theirs for address, theirs in answers.items() if theirs != ours}
    return ours, [address for address in answers if address not in others], others
