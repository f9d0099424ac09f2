import pytest

from support import small_tiles
from tilerank.storage.commit import locking
from tilerank.storage.fs import retry
from tilerank.storage.fs.remote import outage


@pytest.fixture(autouse=True)
def quick(here, monkeypatch):
    monkeypatch.setattr(retry, "DEADLINE", 0.5)
    monkeypatch.setattr(locking, "BEAT", 0.1)
    monkeypatch.setattr(outage, "_known", {})
    monkeypatch.setenv("no_proxy", "*")
    with small_tiles(24, most=1):
        yield


@pytest.fixture
def impatient(monkeypatch):
    """Call it to end requests after that many seconds of silence."""
    return lambda seconds: monkeypatch.setattr(outage, "SILENCE", seconds)
