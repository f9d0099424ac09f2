import os
import sys
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from servers import CREDENTIALS, azure_login, azure_server, s3_server

# OpenBLAS's idle threads would spin in every process that a test starts, on the others' cores.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=100,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "thorough", settings.get_profile("seeded"), derandomize=False, max_examples=2000
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def system_scratch(tmp_path_factory, monkeypatch):
    """Every test must leave the temporary folder as it found it."""
    folder = tmp_path_factory.mktemp("system")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    yield folder
    assert not list(folder.glob("tilerank-*"))


@pytest.fixture(autouse=True, scope="module")
def no_client_left():
    """A client that outlived its cluster would make every later dask array wait for ever."""
    yield
    if distributed := sys.modules.get("distributed"):
        for client in list(distributed.Client._instances):
            with suppress(Exception):
                client.close(timeout=5)
        distributed.client._global_clients.clear()
        sys.modules["dask"].config.config.pop("scheduler", None)


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def shared_matrices():
    if not (root := os.environ.get("TILERANK_TEST_DATA")):
        pytest.skip("TILERANK_TEST_DATA does not name a folder of files from other programs")
    return Path(root, "matrices")


@pytest.fixture(scope="session")
def s3_endpoint():
    with s3_server() as endpoint:
        yield endpoint


@pytest.fixture
def bucket(s3_endpoint, monkeypatch):
    """The URL of an empty bucket. The environment leads to it, in child processes too."""
    import s3fs

    for name, value in {**CREDENTIALS, "AWS_ENDPOINT_URL": s3_endpoint}.items():
        monkeypatch.setenv(name, value)
    name = f"bucket-{uuid.uuid4().hex[:8]}"
    s3fs.S3FileSystem(endpoint_url=s3_endpoint).mkdir(name)
    return f"s3://{name}"


@pytest.fixture(scope="session")
def azure_endpoint(tmp_path_factory):
    if not (program := os.environ.get("TILERANK_AZURITE")):
        pytest.skip("TILERANK_AZURITE does not name Azurite's program: run `make test-azure`")
    with azure_server(program, tmp_path_factory.mktemp("azurite")) as endpoint:
        yield endpoint


@pytest.fixture
def container(azure_endpoint, monkeypatch):
    """The URL of an empty container. The environment leads to it, in child processes too."""
    import adlfs

    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", login := azure_login(azure_endpoint))
    name = f"container-{uuid.uuid4().hex[:8]}"
    adlfs.AzureBlobFileSystem(connection_string=login).mkdir(name)
    return f"az://{name}"
