"""The settings that decide which object a URL means, besides its name and its credentials."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import parse_qsl

SECRET = re.compile("key|secret|token|pass|credential|auth|sas|connection_string|cookie", re.I)
"""Matches the names of options that hold credentials."""
_TUNING = re.compile("timeout|retries|concurrency|connections|size|cache|anon|ssl|verify", re.I)
_SIGNING = re.compile(
    "x-(amz|goog)-.*|signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid"
    "|(access_|auth_)?token|api_?key",
    re.I,
)
_AZURE_SIGNING = re.compile("sig|s[eiprstv]|sip|spr|srt|sk[a-z]+")


def origin(login: str, query: str, options: Mapping[str, Any]) -> list[str]:
    """List the user, the query and the endpoint, the same in every process and for any password."""
    pairs = parse_qsl(query.removeprefix("?"), keep_blank_values=True)
    if "sig" in dict(pairs):
        pairs = [pair for pair in pairs if not _AZURE_SIGNING.fullmatch(pair[0])]
    found = [f"?{name}={value}" for name, value in pairs if not _SIGNING.fullmatch(name)]
    if login:
        found.append(re.sub(":.*@", "@", login))
    return found + sorted(_settings(options))


def _settings(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if name == "connection_string":
            yield from re.findall(r"(?i)(?:AccountName|Endpoint\w*)=[^;?]*", str(value))
        elif SECRET.search(str(name)) or _TUNING.search(str(name)):
            continue
        elif isinstance(value, Mapping):
            yield from _settings(value)
        elif isinstance(value, str | int):  # Other objects print with their address in memory.
            yield re.sub(r"(?<=://)([^:/@]*):[^/]*@", r"\1@", f"{name}={value}")
