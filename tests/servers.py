"""Real servers on loopback: an S3 store, an Azure store, and a proxy that makes them fail."""

import base64
import http.client
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "dummy-secret-4f9a1c"
CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "dummy-key-7b2e",
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_PROXY": "*",
    "no_proxy": "*",
}
AZURE_KEY = base64.b64encode(SECRET.encode()).decode()
_SERVE = """
import logging, sys, threading
from moto.server import ThreadedMotoServer
logging.getLogger("werkzeug").setLevel(logging.ERROR)
ThreadedMotoServer(sys.argv[1], int(sys.argv[2]), verbose=False).start()
print(flush=True)
sys.stdin.read()
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return found


@contextmanager
def s3_server(host="127.0.0.1", prefix=()):
    """Yields its endpoint. It ends with this process, however that ends."""
    port = free_port()
    command = [*prefix, sys.executable, "-c", _SERVE, host, str(port)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout.readline()
            yield f"http://{host}:{port}"
        finally:
            server.kill()


@contextmanager
def azure_server(program, folder):
    """Yields the endpoint of Azurite, which serves the account "account" from memory."""
    port = free_port()
    flags = "--disableTelemetry --inMemoryPersistence --skipApiVersionCheck --silent"
    command = [program, "--blobHost", "127.0.0.1", "--blobPort", str(port), *flags.split()]
    env = {**os.environ, "AZURITE_ACCOUNTS": f"account:{AZURE_KEY}"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=env, cwd=folder) as server:
        try:
            assert any(b"successfully listens" in line for line in server.stdout)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def azure_login(endpoint):
    return f"AccountName=account;AccountKey={AZURE_KEY};BlobEndpoint={endpoint}/account"


@contextmanager
def mute_server():
    """Yields an endpoint that accepts connections, and neither reads nor answers."""
    with socket.create_server(("127.0.0.1", 0), backlog=512) as server:
        yield f"http://127.0.0.1:{server.getsockname()[1]}"


@contextmanager
def faulty_proxy(endpoint):
    """`proxy.fault(method, path)` gives None, a status, or one of these words.

    "drop" closes at once, and "lose" after passing the request on. "stall" falls silent at once,
    and "half" in the middle of the answer. "slow" takes a second over each body, and "garble" sends
    a chunked one without its framing. `proxy.edit` may change the answer's headers.
    """
    over = threading.Event()

    def pieces(size, fault):
        step = max(1, -(-size // 20) if fault == "slow" else size)
        for start in range(0, size, step):
            time.sleep(0.05 * (fault == "slow"))
            yield start, min(size, start + step)

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def relay(self):
            proxy.requests.append((self.command, self.path))
            fault, headers = proxy.fault(self.command, self.path), []
            self.close_connection = True
            if fault == "stall":
                over.wait()
                return
            size = int(self.headers.get("Content-Length", 0))
            body = b"".join(self.rfile.read(stop - start) for start, stop in pieces(size, fault))
            if isinstance(fault, int):
                code = {403: "AccessDenied", 500: "InternalError"}.get(fault, "SlowDown")
                data = f"<Error><Code>{code}</Code><Message>No, {SECRET}</Message></Error>".encode()
                status, headers = fault, [("Content-Length", len(data))]
            elif fault != "drop":
                upstream = http.client.HTTPConnection(endpoint.removeprefix("http://"))
                given = {k: v for k, v in self.headers.items() if k != "Expect"}
                upstream.request(self.command, self.path, body, given)
                answer = upstream.getresponse()
                status, headers, data = answer.status, answer.getheaders(), answer.read()
                upstream.close()
                headers = proxy.edit(self.command, self.path, dict(headers))
                if fault != "garble" and headers.pop("Transfer-Encoding", None):
                    headers["Content-Length"] = len(data)
            if fault not in ("drop", "lose"):
                with suppress(OSError):
                    self.send_response_only(status)
                    for header in {**dict(headers), "Connection": "close"}.items():
                        self.send_header(*header)
                    self.end_headers()
                    size = len(data) // (2 if fault == "half" else 1) * (self.command != "HEAD")
                    for start, stop in pieces(size, fault):
                        self.wfile.write(data[start:stop])
                    if fault == "half":
                        over.wait()

        do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = relay

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        proxy.socket.listen(128)
        proxy.fault, proxy.requests = lambda method, path: None, []
        proxy.edit = lambda method, path, headers: headers
        proxy.endpoint = f"http://127.0.0.1:{proxy.server_port}"
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield proxy
        finally:
            over.set()
            proxy.shutdown()
