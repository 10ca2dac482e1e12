"""Workers that listen on a port, started as a user would start them."""

import contextlib
import subprocess
import sys
from pathlib import Path

from repertory.mailbox import wire_tls
from tests.workers.kernels import MODULES

ROOT = Path(__file__).resolve().parents[2]


def new_credentials(directory, name="cluster.pem"):
    wire_tls.write_credentials(directory / name, wire_tls.generate_credentials())
    return directory / name


class Server:
    def __init__(self, credentials, address="127.0.0.1:0", prefix=()):
        self.credentials = credentials
        command = [*prefix, sys.executable, "-m", "repertory", "worker", "--listen", address]
        command += ["--credentials", credentials, *[f"--allow={name}" for name in MODULES]]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT)
        self.pid = self.process.pid
        line = self.process.stdout.readline()
        assert line.startswith("Listening on "), line
        self.address = line.split()[-1]

    def options(self, tasks=1):
        """For `open_runtime`. Each connection gets a device of its own."""
        return {"cluster": {"worker": [self.address] * tasks}, "credentials": self.credentials}

    def stop(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()


@contextlib.contextmanager
def serving(*args, **kwargs):
    server = Server(*args, **kwargs)
    try:
        yield server
    finally:
        server.stop()
