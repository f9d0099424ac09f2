"""Splitting a URL into its printable location and its credentials."""

import re
from collections.abc import Mapping
from typing import Any

from tilerank.errors import ArgumentError
from tilerank.storage.fs.remote.access import Access
from tilerank.storage.fs.remote.clients import FAMILIES

_PARTS = re.compile(r"([a-z][a-z0-9+.-]*)://([^/]*@)?([^?]*)(.*)", re.I | re.S)


def parse_url(text: str, options: Mapping[str, Any]) -> tuple[Access, str]:
    """Split a URL, and refuse one that could show a secret or be taken for another object."""
    match = _PARTS.fullmatch(text)
    protocol = match[1].lower().replace("s3a", "s3") if match else ""
    if not match or not match[3].strip("/"):
        raise ArgumentError(
            "That URL is empty, or chains protocols. Give one such as s3://bucket/A.zarr."
        )
    if protocol in ("s3", "gs", "gcs") and re.match(r"[^/]*://[^/]*(@|:.*@)", text):
        raise ArgumentError(
            f"{protocol}:// URLs cannot hold credentials. Give them in the environment, or as "
            "storage_options=."
        )
    if not match[2] and re.match(r"[^/]*://[^/]*:.*@", text):
        raise ArgumentError(
            "That URL seems to hold a password with / in it. Write that as %2F, and an @ in "
            "the path as %40."
        )
    if match[4] and not protocol.startswith("http"):
        raise ArgumentError(
            f"{protocol}:// URLs cannot hold a ?. Choose another name, and give any settings "
            "as storage_options=."
        )
    login, path = match[2] or "", match[3]
    if FAMILIES.get(protocol) == "azure":
        if ":" in login or "#" in text:  # adlfs drops whatever follows a #.
            raise ArgumentError(
                f"{protocol}:// URLs cannot hold credentials or a #. Give credentials in the "
                "environment or as storage_options=, and choose a name without a #."
            )
        login, path = "", login + path  # What stands before the @ is the container.
    location = "/" * path.startswith("/") + "/".join(part for part in path.split("/") if part)
    return Access(protocol, login, match[4], dict(options)), location
