"""Real server processes for tests and benchmarks."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

import bnserve

COMMAND = [sys.executable, "-m", "bnserve_server"]
DEVICE = os.environ.get("BNSERVE_TEST_DEVICE", "cpu")


def free_port():
    """Return a loopback port that nothing is using now."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def held_port(address):
    """Keep a loopback port from programs that ask for any free one. A server can still take it."""
    host, _, port = address.rpartition(":")
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if host == "127.0.0.1":
            with contextlib.suppress(OSError):
                holder.bind((host, int(port)))
        yield


def wait_until(condition, seconds=30):
    """Poll until `condition` gives something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.01)
    return value


def cli(*arguments, **options):
    """Run the `bnserve` command to its end, and return the completed process."""
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


class ServerProcess:
    """Runs `bnserve serve` with `options` as its flags. A restart keeps the store and the ports."""

    def __init__(self, folder, *, prefix=(), env=None, movable_clock=False, **options):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.log = self.folder / "server.log"
        self.options = {
            "listen": "127.0.0.1:0",
            "metrics": "127.0.0.1:0",
            "store": self.folder / "store.sqlite",
            "device": DEVICE,
            "log_format": "json",
        } | options
        self.prefix, self.env = list(prefix), os.environ | (env or {})
        self.process = None
        if movable_clock:
            (clock := self.folder / "clock").write_bytes(bytes(8))
            paths = [str(Path(__file__).with_name("clock")), self.env.get("PYTHONPATH")]
            self.env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
            self.env["CLOCK_OFFSET_FILE"] = str(clock)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    @property
    def flags(self):
        return [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
            for name, value in self.options.items()
        ]

    @property
    def pid(self):
        return self.process.pid

    def start(self):
        with (
            self.log.open("a") as log,
            held_port(self.options["listen"]),
            held_port(self.options["metrics"] or "off"),
            held_port(self.options.get("direct", "off")),
        ):
            seen = len(self.events("serving"))
            command = [*self.prefix, *COMMAND, "serve", *self.flags]
            self.process = subprocess.Popen(command, stderr=log, env=self.env)
            wait_until(
                lambda: self.events("serving")[seen:] or self.process.poll() is not None, 180
            )
        assert self.process.poll() is None, self.log.read_text()
        serving = self.events("serving")[-1]
        self.address = self.options["listen"] = serving["address"]
        self.http_address = serving.get("http")
        self.metrics_address = self.options["metrics"] = serving["metrics"]
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        """Send SIGTERM, wait for the server to exit, and return its status."""
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(60)

    def restart(self):
        self.kill()
        return self.start()

    def move_clock(self, seconds):
        """Make the wall clock of a server with a `movable_clock` jump, for good."""
        np.memmap(self.env["CLOCK_OFFSET_FILE"], np.int64)[0] += seconds

    def outlast_retention(self, hurry=lambda: None):
        """Call `hurry`, and wait until the server has forgotten every request id from before."""
        with self.connect() as client:
            bn = client.session("retention", channels=1)
            first = bn.set(bias=[1.0], request_id=bn.id)
            hurry()
            wait_until(lambda: bn.set(bias=[1.0], request_id=bn.id) > first)
            bn.delete()

    def connect(self, **options):
        return bnserve.connect(self.address, **options)

    def events(self, name=None):
        """Return the server's log entries so far, or only those of the event `name`."""
        lines = self.log.read_text().splitlines(keepends=True)
        events = [json.loads(line) for line in lines if line[0] == "{" and line.endswith("}\n")]
        return [event for event in events if name in (None, event["event"])]

    def scrape(self):
        with urllib.request.urlopen(f"http://{self.metrics_address}/metrics", timeout=10) as page:
            return page.read().decode()

    def metric(self, name, **labels):
        """Return the sum of the samples of `name` that have `labels`."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.scrape())
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def memory(self, field="VmRSS"):
        """Return the server's memory in bytes: VmRSS now, or VmHWM at the peak."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.partition(f"{field}:")[2].split()[0]) * 1024

    def store_bytes(self):
        """Return the size of the server's SQLite store, with its log."""
        return sum(file.stat().st_size for file in self.folder.glob("store.sqlite*"))

    def descriptors(self):
        return len(list(Path(f"/proc/{self.pid}/fd").iterdir()))
