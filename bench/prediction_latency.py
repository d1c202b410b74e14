"""Times prediction from an image file in checkrail's Python package, tuned PyTorch and ONNX Runtime.

speed.py runs it as `prediction_latency.py CHECKPOINT ONNX_OUTPUT IMAGE...`. The runtimes alternate on each image, and
the minimum seconds of each are printed as JSON.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import checkrail
import numpy
import onnxruntime
from PIL import Image
from pytorch_baseline import create_predictor

DETECTION_COUNT = 20


def time_prediction(predict: Callable[[Path], object], image: Path) -> float:
    # Lets the previous runtime's threads stop spinning.
    time.sleep(0.1)
    start_time = time.perf_counter()
    predict(image)
    return time.perf_counter() - start_time


def main(checkpoint: Path, onnx_path: Path, *images: Path) -> None:
    model = checkrail.load(checkpoint, device="cpu")
    # An untrained model's scores are nearly equal, so any fixed threshold would keep every box or none.
    scores = model.predict(images[0], conf=0)[0].scores[:DETECTION_COUNT]
    score_threshold = float(scores[-1])
    pytorch_scores = create_predictor(checkpoint, 0.9 * score_threshold)(images[0]).scores[:1].float()
    if not numpy.allclose(pytorch_scores, scores[:1], rtol=0.05):
        sys.exit(f"PyTorch's top score must be within 5% of checkrail's {scores[0]}, got {pytorch_scores.tolist()}")
    model.export(onnx_path, conf=score_threshold)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(onnx_path, options)
    predictors: dict[str, Callable[[Path], object]] = {
        "checkrail": lambda image: model.predict(image, conf=score_threshold),
        "pytorch": create_predictor(checkpoint, score_threshold),
        "onnxruntime": lambda image: session.run(None, {"image": numpy.asarray(Image.open(image))}),
    }
    rounds = [{name: time_prediction(predict, image) for name, predict in predictors.items()} for image in images]
    print(json.dumps({name: min(seconds[name] for seconds in rounds) for name in predictors}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
