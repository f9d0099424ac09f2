"""URLs that may be different objects differ, and renewed credentials change nothing."""

import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

import tilerank as tr
from servers import SECRET
from support import assert_product, interrupted_after, sample
from tilerank.storage.fs.paths import locate
from tilerank.storage.fs.remote.parsing import parse_url
from tilerank.storage.fs.stamp import stamp


def access(given):
    return parse_url(*(given if isinstance(given, tuple) else (given, {})))[0]


def s3(**options):
    return "s3://b/m", options


def azure(account, key):
    return "az://c/m", {"connection_string": f"AccountName={account};AccountKey={key}"}


@pytest.mark.parametrize(
    ("one", "renewed", "other"),
    [
        ("sftp://ann:old@host/m", "sftp://ann:new@host/m", "sftp://bob:old@host/m"),
        ("http://h/m?key=1&token=a", "http://h/m?key=1&token=b", "http://h/m?key=2&token=a"),
        ("http://h/m?v=1&sig=a&se=1", "http://h/m?v=1&sig=b&se=2", "http://h/m?v=2&sig=a&se=1"),
        ("http://h/m?X-Amz-Date=1", "http://h/m?X-Amz-Date=2", "http://h/m?versionId=1"),
        (s3(endpoint_url="a", key="1"), s3(endpoint_url="a", key="2"), s3(endpoint_url="b")),
        (s3(), s3(config_kwargs={"read_timeout": 99}), s3(client_kwargs={"endpoint_url": "b"})),
        (azure("a", "old"), azure("a", "new"), azure("b", "old")),
    ],
)
def test_origins(one, renewed, other):
    assert access(one).origin == access(renewed).origin != access(other).origin
    assert access(one).account == access(one).account != access(other).account


class ByQuery(SimpleHTTPRequestHandler):
    """It serves ?id=NAME, and gives all files the same ETag."""

    def translate_path(self, path):
        return os.path.join(self.directory, path.partition("m.npy?id=")[2][:1] or "absent")

    def end_headers(self):
        self.send_header("ETag", '"same"')
        super().end_headers()

    def log_message(self, *_):
        pass


def test_two_queries_are_two_matrices_and_a_new_token_resumes(here):
    values = {name: sample((48, 20), seed=ord(name)) for name in "ab"}
    for name, matrix in values.items():
        with open(name, "wb") as file:
            np.save(file, matrix)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(ByQuery, directory=here)) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/m.npy?id={{}}&token={{}}".format
        a, b = tr.open(url("a", SECRET)), tr.open(url("b", SECRET))
        assert_product((a @ b.T).compute(), values["a"], values["b"].T)
        assert SECRET not in stamp(locate(url("a", SECRET)))
        for name, resumed in (("a", 2), ("b", 0)):
            with interrupted_after(2):
                (a @ b.T).save(dest := f"{name}.zarr")
            stored = (tr.open(url(name, "renewed")) @ b.T).save(dest)
            assert stored.report.tasks_resumed == resumed
            assert_product(stored.compute(), values[name], values["b"].T)
        server.shutdown()
