"""Hosts made of network namespaces. These tests need root; `make test-cluster` runs them."""

import os
import shlex
import subprocess
import sys
import uuid
from contextlib import ExitStack, suppress

import psutil
import pytest


class Host:
    def __init__(self, stack, folder):
        self.name, self.stack, self.folder = f"tilerank-{uuid.uuid4().hex[:8]}", stack, folder
        self.environment = dict(os.environ)
        self.prefix = ["nsenter", f"--net=/run/netns/{self.name}", "unshare", "--mount"]
        subprocess.run(["ip", "netns", "add", self.name], check=True)
        stack.callback(subprocess.run, ["ip", "netns", "delete", self.name])
        stack.callback(self._end_processes)
        self.ip("link set lo up")

    def _end_processes(self):
        """Everything in this namespace was started here, daemons' children included."""
        found = subprocess.run(["ip", "netns", "pids", self.name], capture_output=True, text=True)
        for pid in found.stdout.split():
            with suppress(psutil.NoSuchProcess):
                psutil.Process(int(pid)).kill()

    def ip(self, line):
        subprocess.run(["ip", "-n", self.name, *line.split()], check=True)

    def run(self, *command, status=0):
        done = subprocess.run(
            [*self.prefix, *map(str, command)],
            capture_output=True,
            text=True,
            env=self.environment,
            timeout=90,
        )
        assert status is None or done.returncode == status, done.stdout + done.stderr
        return done

    def tilerank(self, line, status=0):
        done = self.run(sys.executable, "-m", "tilerank", *line.split(), status=status)
        assert "Traceback" not in done.stderr
        return done

    def start(self, *command, own_disk=False):
        """With `own_disk`, the test's folder and the temporary folder are empty and private."""
        line = shlex.join(map(str, command))
        if own_disk:
            places = (shlex.quote(str(place)) for place in (os.environ["TMPDIR"], self.folder))
            line = (
                "".join(f"mount -t tmpfs none {p} && cd {p} && " for p in places) + f"exec {line}"
            )
        log = self.stack.enter_context((self.folder / f"{self.name}.log").open("a"))
        process = subprocess.Popen(
            [*self.prefix, "sh", "-c", line], stdout=log, stderr=log, env=self.environment
        )
        self.stack.callback(process.wait)
        self.stack.callback(process.kill)


@pytest.fixture
def host(here):
    assert os.geteuid() == 0, "network namespaces need root: run `make test-cluster`"
    with ExitStack() as stack:
        yield lambda: Host(stack, here)
