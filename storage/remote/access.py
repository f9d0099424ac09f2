"""The credentials and settings behind a URL, and requests whose errors never show them."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import unquote

from tilerank.errors import ArgumentError, StorageError, TilerankError
from tilerank.storage.retry import retried

Result = TypeVar("Result")

_SECRET = re.compile("key|secret|token|pass|credential|auth|sas|connection_string|cookie", re.I)
_CLOUD = re.compile("(AWS|AZURE|GOOGLE|FSSPEC)_")
_LASTING = (errno.EINVAL, errno.EPERM, errno.EMSGSIZE, errno.ENOSPC, errno.ENOTEMPTY)
_ANSWERS = (FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError)


@dataclass(frozen=True, repr=False, eq=False)
class Access:
    protocol: str
    login: str
    """What stood before the host in the URL, with its @."""
    query: str
    options: Mapping[str, Any]

    def url(self, location: str) -> str:
        """With any credentials that it was given with, so not for messages."""
        return f"{self.protocol}://{self.login}{location}{self.query}"

    def connect(self, location: str) -> tuple[Any, str]:
        """The file system, which fsspec caches, and the path within it."""
        import fsspec

        options = {"use_listings_cache": False, **self.options}
        if self.protocol == "s3":  # Three layers of retries would multiply.
            given = {**fsspec.config.conf.get("s3", {}), **options}.get("config_kwargs", {})
            options["config_kwargs"] = {"retries": {"total_max_attempts": 1}, **given}
        elif self.protocol.startswith("http"):
            del options["use_listings_cache"]
        try:
            system, path = fsspec.url_to_fs(self.url(location), **options)
        except (ImportError, ValueError, TypeError) as error:
            problem = self.scrubbed(str(error)).rstrip(".")
        else:
            if self.protocol == "s3":
                system.retries = 1
            return system, path
        raise ArgumentError(
            f"Cannot use {self.protocol}:// URLs: {problem}. Check the URL and storage_options, "
            "and that fsspec's package for it is installed, such as s3fs."
        )

    def request(self, action: str, location: str, call: Callable[[Any, str], Result]) -> Result:
        """`call(system, path)`, with retries. Absence and existence are left to the caller."""
        try:
            return retried(lambda: call(*self.connect(location)), _may_pass)
        except TilerankError:
            raise
        except _ANSWERS as error:
            kind = FileExistsError if isinstance(error, FileExistsError) else FileNotFoundError
            failure: OSError = kind(errno.ENOENT, self.scrubbed(str(error)) or "No such object")
        except Exception as error:  # Each store's client has errors of its own.
            problem = self.scrubbed(str(error)).rstrip(".") or type(error).__name__
            remedy = "the URL, and the credentials of this process and of every worker"
            if _may_pass(error):
                remedy = "the endpoint and the network"
            failure = StorageError(
                f"Cannot {action} {self.protocol}://{location}: {problem}. Check {remedy}, then "
                "run the same command again: it resumes."
            )
        raise failure  # Out here, so that the original is not chained to it.

    def scrubbed(self, text: str) -> str:
        import fsspec

        settings = {name: value for name, value in os.environ.items() if _CLOUD.match(name)}
        secrets = {*_secrets([self.options, settings, fsspec.config.conf])}
        secrets |= {self.login, self.query, *self.login.rstrip("@").split(":")}
        secrets |= {pair.partition("=")[2] for pair in self.query.split("&")}
        for secret in sorted({*secrets, *map(unquote, secrets)}, key=len, reverse=True):
            text = text.replace(secret, "***") if len(secret) > 3 else text
        return re.sub(r"(?<=://)[^/\s]*@|(?<=\S)\?[^\s'\"]*=[^\s'\"]*", "", text)


def _secrets(value: Any, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _secrets(inner, is_secret or bool(_SECRET.search(str(name))))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _secrets(inner, is_secret)
    elif is_secret and isinstance(value, str):
        yield value


def _may_pass(error: Exception) -> bool:
    status = getattr(error, "status", None)  # Of an HTTP client.
    if isinstance(status, int):
        return status >= 500 or status in (408, 429)
    if isinstance(error, OSError):
        lasting = isinstance(error, (*_ANSWERS, PermissionError, TilerankError))
        return not lasting and error.errno not in _LASTING
    return bool(re.search("Connect|Timeout|Payload|Incomplete|Stream|HTTP", type(error).__name__))
