"""Tests against other implementations and on real data. They fail, and never skip, if a dependency is missing."""

import functools
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from binaries import CHECKRAIL, ROOT

pytest.register_assert_rewrite("exported_model", "static_model", "transformer_comparison")

# huggingface_hub reads these on import, and passes them to poll(), which overflows above 2**31 milliseconds.
MAX_HUB_TIMEOUT_SECONDS = 2_000_000
for variable in ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"]:
    if int(os.environ.get(variable, 0)) > MAX_HUB_TIMEOUT_SECONDS:
        os.environ[variable] = str(MAX_HUB_TIMEOUT_SECONDS)

# By ResNet depth. Only the tests of depth 18 need accurate detections.
STEP_COUNTS = {18: 40, 50: 6}


@pytest.fixture(autouse=True)
def remove_tmp_path(tmp_path):
    """Checkpoints are hundreds of megabytes each."""
    yield
    shutil.rmtree(tmp_path)


@pytest.fixture(scope="session")
def data_root():
    directory = Path(os.environ.get("CHECKRAIL_TEST_DATA", ROOT.parent / "shared/data"))
    assert (directory / "bccd").is_dir(), (
        f"CHECKRAIL_TEST_DATA must be the directory of real data sets, got {directory}; see docs/testing.md"
    )
    return directory


@pytest.fixture(scope="session")
def run_checkrail():
    """A function that runs the binary. With --json it returns the parsed lines, and otherwise standard error."""
    targets = ["--lib", "--bins", "--examples"]
    subprocess.run(["cargo", "build", "--quiet", "--release", "--workspace", *targets], cwd=ROOT, check=True)

    def run_command(*arguments, expected_status=0):
        completed = subprocess.run([CHECKRAIL, *map(str, arguments)], capture_output=True, text=True)
        assert completed.returncode == expected_status, completed.stderr
        if "--json" in arguments:
            return [json.loads(line) for line in completed.stdout.splitlines()]
        return completed.stderr

    return run_command


@pytest.fixture(scope="session")
def get_trained_run(run_checkrail, data_root, tmp_path_factory):
    """A function from a ResNet depth to the run of an FPN model, trained on BCCD until it has detections."""

    @functools.cache
    def train_model(depth):
        run_directory = tmp_path_factory.mktemp("run")
        flags = ["--model", f"frcnn-r{depth}-fpn", "--imgsz", 320, "--steps", STEP_COUNTS[depth], "--val", "none"]
        run_checkrail("train", data_root / "bccd", *flags, "--out", run_directory)
        return run_directory

    return train_model
