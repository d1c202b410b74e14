"""Builds checkrail, and runs commands while measuring their time and peak memory."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

BENCH_DIRECTORY = Path(__file__).resolve().parent
ROOT = BENCH_DIRECTORY.parent
# The parent of the `models` package.
REFERENCE_DIRECTORY = ROOT / "tests/reference"
RELEASE_DIRECTORY = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release"
CHECKRAIL = RELEASE_DIRECTORY / "checkrail"
BUILD_COMMAND = ["cargo", "build", "--quiet", "--release", "--workspace", "--all-targets"]


@dataclass
class Measurement:
    stdout: str
    seconds: float
    peak_rss_gib: float


class Process:
    """A running command. Its standard error is shown only if it fails."""

    def __init__(self, *command: object, environment: dict[str, str] | None = None) -> None:
        self.stderr = tempfile.TemporaryFile("w+")  # noqa: SIM115 (`wait` and `kill` close it)
        self.start_time = time.perf_counter()
        self.popen = subprocess.Popen(
            [str(argument) for argument in command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.stderr,
            env=os.environ | (environment or {}),
            text=True,
        )
        assert self.popen.stdin and self.popen.stdout
        self.stdin = self.popen.stdin
        self.stdout = self.popen.stdout

    def wait(self) -> Measurement:
        """Closes standard input and waits for the process. Exits the benchmark if its status is not 0."""
        self.stdin.close()
        stdout = self.stdout.read()
        _, status, usage = os.wait4(self.popen.pid, 0)
        with self.stderr:
            self.stderr.seek(0)
            if status != 0:
                sys.exit(f"{self.popen.args!r} failed:\n{self.stderr.read()}")
        return Measurement(stdout, time.perf_counter() - self.start_time, usage.ru_maxrss / 2**20)

    def kill(self) -> None:
        with self.popen:
            self.popen.kill()
        self.stderr.close()


def build_checkrail() -> None:
    subprocess.run(BUILD_COMMAND, cwd=ROOT, check=True)


def measure_command(*command: object, environment: dict[str, str] | None = None) -> Measurement:
    return Process(*command, environment=environment).wait()


def start_script(name: str, *arguments: object, environment: dict[str, str] | None = None) -> Process:
    """Starts a script of this directory with the reference models on its import path."""
    python_path = os.pathsep.join(filter(None, [str(REFERENCE_DIRECTORY), os.environ.get("PYTHONPATH")]))
    environment = {"PYTHONPATH": python_path} | (environment or {})
    return Process(sys.executable, BENCH_DIRECTORY / name, *arguments, environment=environment)


@contextmanager
def temporary_directory() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory)
