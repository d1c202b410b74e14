"""Times predictors in alternating rounds."""

import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import onnxruntime
from processes import Process

MIN_ROUND_COUNT = 2
MIN_SECONDS = 4
# Lets the previous runtime's threads stop spinning.
ROUND_GAP_SECONDS = 0.1

Input = TypeVar("Input")


def create_session(onnx_path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    return onnxruntime.InferenceSession(onnx_path, options)


def run_checkrail(worker: Process, paths: list[Path]) -> None:
    print(*paths, sep="\t", file=worker.stdin, flush=True)
    if not worker.stdout.readline():
        worker.wait()


def time_predictors(predictors: Mapping[str, Callable[[Input], object]], model_input: Input) -> dict[str, float]:
    seconds: dict[str, list[float]] = {name: [] for name in predictors}
    deadline = time.perf_counter() + MIN_SECONDS
    while min(map(len, seconds.values())) < MIN_ROUND_COUNT or time.perf_counter() < deadline:
        for name, predict in predictors.items():
            time.sleep(ROUND_GAP_SECONDS)
            start_time = time.perf_counter()
            predict(model_input)
            seconds[name].append(time.perf_counter() - start_time)
    return {name: min(durations) for name, durations in seconds.items()}
