"""Real servers on loopback: an S3 store, and a proxy that makes it fail."""

import http.client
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
def faulty_proxy(endpoint):
    """`proxy.fault(method, path)` gives None, a status, "drop", or "lose" for the answer alone."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            proxy.requests.append((self.command, self.path))
            fault, headers = proxy.fault(self.command, self.path), []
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
            self.close_connection = True
            if fault not in ("drop", "lose"):
                with suppress(OSError):
                    self.send_response_only(status)
                    for header in {**dict(headers), "Connection": "close"}.items():
                        self.send_header(*header)
                    self.end_headers()
                    self.wfile.write(data if self.command != "HEAD" else b"")

        do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = relay

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        proxy.fault, proxy.requests = lambda method, path: None, []
        proxy.endpoint = f"http://127.0.0.1:{proxy.server_port}"
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
