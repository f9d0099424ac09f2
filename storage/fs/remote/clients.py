"""What differs among fsspec's clients for S3, Azure, Google Cloud Storage and the web."""

import errno
import inspect
import re
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from tilerank.errors import TilerankError
from tilerank.units import MiB

FAMILIES = {
    "s3": "s3",
    **dict.fromkeys(("gs", "gcs"), "gs"),
    **dict.fromkeys(("az", "abfs", "abfss"), "azure"),
    **dict.fromkeys(("http", "https"), "web"),
}
"""The kind of store for each protocol. Others may have folders that must be made and removed."""
EXISTENCE_ERRORS = (FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError)
MOST_PARTS = 9000
"""The most parts of one upload, with a margin below S3's limit of 10,000."""
_PERMANENT = (errno.EINVAL, errno.EPERM, errno.EMSGSIZE, errno.ENOSPC, errno.ENOTEMPTY)
_NETWORK = re.compile("[Cc]onnect|Timeout|Payload|Incomplete|Stream|HTTP|Service(Request|Response)")


def connect(protocol: str, url: str, given: Mapping[str, Any], timeout: float) -> tuple[Any, str]:
    """Return the file system, which fsspec caches, and the path within it.

    The client's own retries are turned down, since they would multiply ours. `timeout` replaces
    its own limits, and should be longer than any that the watchdog applies.
    """
    import fsspec

    from tilerank.storage.fs.remote.watchdog import event_loop  # Local jobs need no asyncio.

    family = FAMILIES.get(protocol)
    configured = fsspec.config.apply_config(fsspec.get_filesystem_class(protocol), given)
    options = {"use_listings_cache": False, **configured}
    if family:
        import aiohttp

        options["loop"] = event_loop()
        limits = aiohttp.ClientTimeout(sock_read=timeout)
    if family == "s3":
        ours = {"retries": {"total_max_attempts": 1}, "read_timeout": timeout}
        options["config_kwargs"] = {**ours, **options.get("config_kwargs", {})}
    elif family == "gs":
        options.setdefault("requests_timeout", limits)
    elif family == "web":
        del options["use_listings_cache"]
        options["client_kwargs"] = {"timeout": limits, **options.get("client_kwargs", {})}
    system, path = fsspec.url_to_fs(url, **options)
    if family == "s3":
        system.retries = 1
    elif family == "gs" and (once := getattr(type(system)._request, "__wrapped__", None)):
        system._request = partial(once, system)
    elif family == "azure":  # Quick retries spare a long upload from starting again.
        system.service_client._config.retry_policy.get_backoff_time = lambda settings: 0.1
        named = re.search(r"@(\w+)\.(?:dfs|blob)\.core\.", url)
        if named and named[1] != (account := system.service_client.account_name):
            raise ValueError(f"the URL names the account {named[1]}, but the settings {account}")
    return system, path


def status_of(error: BaseException) -> int | None:
    """Return the HTTP status of a failure, wherever its client keeps that."""
    if isinstance(answer := getattr(error.__cause__, "response", None), dict):  # s3fs
        return int(answer.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
    if type(error) is OSError and str(error).startswith("Forbidden"):  # gcsfs
        return 403
    found = (getattr(error, name, None) for name in ("status", "status_code", "code"))
    return next((status for status in found if isinstance(status, int) and status >= 400), None)


def is_transient(error: BaseException) -> bool:
    """Tell whether the same request might succeed later."""
    status, cause = status_of(error), error.__cause__
    if isinstance(error, (PermissionError, TilerankError)) or status in (401, 403, 416):
        return False
    if isinstance(error, OSError) and not isinstance(error, EXISTENCE_ERRORS):
        return error.errno not in _PERMANENT
    if status:
        return status >= 500 or status in (408, 429)
    # adlfs wraps some errors, and the web's client reports any failure as absence.
    return bool(_NETWORK.search(type(error).__name__) or (cause and is_transient(cause)))


def read_whole(family: str | None, system: Any, path: str) -> bytes:
    """Read an object in one request. Recent releases of s3fs would ask for its size first."""
    asks = family == "s3" and "max_concurrency" in inspect.signature(system._cat_file).parameters
    return bytes(system.cat_file(path, **({"max_concurrency": 1} if asks else {})))


def if_unchanged(family: str | None, about: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that let a write succeed only on the version that `about` describes."""
    if family == "azure":
        from azure.core import MatchConditions

        return {"etag": about["etag"], "match_condition": MatchConditions.IfNotModified}
    return {"IfMatch": about["ETag"]} if family == "s3" else {}


def open_upload(family: str | None, system: Any, path: str, size: int) -> Any:
    """Open an object for writing, in parts that suit its final size."""
    file = system.open(path, "wb", block_size=max(8 * MiB, size // MOST_PARTS))
    if family == "azure":  # The file's own client would pause for a minute between its retries.
        file.container_client = system.service_client.get_container_client(file.container_name)
    return file


def copy(
    family: str | None, system: Any, source: str, target: str, size: int, stall: float
) -> None:
    """Copy inside the store, and return only when the copy is complete.

    `size` may be 0 for an object below 400 GiB. A copy fails after `stall` seconds of no progress.
    """
    if family == "azure":
        _copy_blob(system, source, target, stall)
    elif family == "s3" and (part := size // MOST_PARTS) > 50 * MiB:
        system.cp_file(source, target, block=part)
    else:
        system.cp_file(source, target)


def _copy_blob(system: Any, source: str, target: str, stall: float) -> None:
    from fsspec.asyn import sync

    blob = system.service_client.get_blob_client(*system.split_path(target)[:2])

    def state() -> Any:
        return sync(system.loop, blob.get_blob_properties).copy

    try:
        system.cp_file(source, target)
    except Exception as error:
        if getattr(error, "error_code", None) != "PendingCopyOperation":
            raise
        sync(system.loop, blob.abort_copy, state().id)  # It is an earlier attempt's or run's.
        system.cp_file(source, target)
    progress, since = None, time.monotonic()
    while (found := state()).status == "pending":
        if found.progress != progress:
            progress, since = found.progress, time.monotonic()
        elif time.monotonic() - since > stall:
            raise TimeoutError("the store's copy makes no progress")
        time.sleep(min(1, stall / 100))
    if found.status != "success":
        raise OSError(f"the store's copy ended as {found.status}: {found.status_description}")
