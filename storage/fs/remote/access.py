"""The credentials and settings behind a URL, and requests whose errors never show them."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import unquote

import xxhash

from tilerank.errors import ArgumentError, StorageError, TilerankError
from tilerank.storage.fs.remote import clients, outage
from tilerank.storage.fs.remote.origin import SECRET, origin

Result = TypeVar("Result")

_KEYS = re.compile("(?:AccountKey|SharedAccessSignature)=[^;]*")
_CLOUD = re.compile("(AWS|AZURE|GOOGLE|FSSPEC)_")


@dataclass(frozen=True, repr=False, eq=False)
class Access:
    protocol: str
    login: str
    """The user and password that stood before the host in the URL, with their @."""
    query: str
    options: Mapping[str, Any]

    @property
    def family(self) -> str | None:
        return clients.FAMILIES.get(self.protocol)

    @property
    def account(self) -> str:
        """A digest of all settings, credentials included. It is never stored."""
        settings = self.login, self.query, sorted(self.options.items())
        return xxhash.xxh3_128_hexdigest(ascii(settings).encode())

    @property
    def origin(self) -> str:
        """A digest that outlasts a renewal of the credentials, or "" for a plain URL."""
        parts = origin(self.login, self.query, self.options)
        return xxhash.xxh3_128_hexdigest(ascii(parts).encode()) if parts else ""

    @property
    def silence(self) -> float:
        """Seconds that a request may be silent. Any longer timeout among the options counts."""
        import fsspec

        given = {**fsspec.config.conf.get(self.protocol, {}), **self.options}
        return max([outage.SILENCE, *_timeouts(given)])

    @property
    def copy_silence(self) -> float:
        return outage.COPY_FACTOR * self.silence

    def url(self, location: str) -> str:
        """Return the full URL. It includes any credentials, so it must not appear in messages."""
        return f"{self.protocol}://{self.login}{location}{self.query}"

    def connect(self, location: str) -> tuple[Any, str]:
        """The file system, which fsspec caches, and the path within it."""
        try:
            url, timeout = self.url(location), 2 * self.copy_silence
            return clients.connect(self.protocol, url, self.options, timeout)
        except (ImportError, ValueError, TypeError) as error:
            problem = self.redacted(str(error)).rstrip(".")
        raise ArgumentError(
            f"Cannot use {self.protocol}:// URLs: {problem}. Check the URL and storage_options, "
            "and that fsspec's package for it is installed, such as s3fs or adlfs."
        )

    def request(self, action: str, location: str, call: Callable[[Any, str], Result]) -> Result:
        """Run `call(system, path)` with retries, and keep credentials out of its errors.

        `FileNotFoundError` and `FileExistsError` are passed on. Other errors become `StorageError`.
        """
        store = outage.outages_of(f"{self.protocol}://{location.partition('/')[0]}", self.account)
        failure: OSError
        try:
            return store.request(action, lambda: call(*self.connect(location)), self.silence)
        except TilerankError:
            raise
        except Exception as error:  # Each store's client has errors of its own.
            is_answer = isinstance(error, clients.EXISTENCE_ERRORS)
            is_transient = clients.is_transient(error)
            if is_answer and not is_transient:
                kind = FileExistsError if isinstance(error, FileExistsError) else FileNotFoundError
                failure = kind(errno.ENOENT, self.redacted(str(error)) or "No such object")
            else:
                cause = error.__cause__ if is_answer else error
                problem = self.redacted(str(cause)).rstrip(".") or type(cause).__name__
                remedy = "the URL, and the credentials of this process and of every worker"
                if is_transient:
                    remedy = "the endpoint and the network"
                failure = StorageError(
                    f"Cannot {action} {self.protocol}://{location}: {problem}. Check {remedy}, "
                    "then run the same command again: it resumes."
                )
        raise failure  # Out here, so that the original is not chained to it.

    def zarr_store(self, location: str) -> Any:
        """Return a store through which Zarr reads with the same client, and so the same limits."""
        from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
        from zarr.storage import FsspecStore

        system, path = self.connect(location)
        return FsspecStore(AsyncFileSystemWrapper(system, asynchronous=True), True, path)

    def redacted(self, text: str) -> str:
        """Return the text without any credentials."""
        import fsspec

        settings = {name: value for name, value in os.environ.items() if _CLOUD.match(name)}
        secrets = {*_secrets([self.options, settings, fsspec.config.conf])}
        secrets |= {self.login, self.query, *self.login.rstrip("@").split(":")}
        secrets |= {pair.partition("=")[2] for pair in self.query.split("&")}
        secrets |= {part.partition("=")[2] for whole in secrets for part in _KEYS.findall(whole)}
        for secret in sorted({*secrets, *map(unquote, secrets)}, key=len, reverse=True):
            text = text.replace(secret, "***") if len(secret) > 3 else text
        return re.sub(r"(?<=://)[^/\s]*@|(?<=\S)\?[^\s'\"]*=[^\s'\"]*", "", text)


def _secrets(value: Any, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _secrets(inner, is_secret or bool(SECRET.search(str(name))))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _secrets(inner, is_secret)
    elif is_secret and isinstance(value, str):
        yield value


def _timeouts(options: Mapping[str, Any]) -> Iterator[float]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _timeouts(value)
        elif "timeout" in str(name) and isinstance(value, int | float):
            yield value
