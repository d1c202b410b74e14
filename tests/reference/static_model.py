"""Runs checkrail's static ONNX exports in ONNX Runtime, OpenVINO and OpenCV."""

import json

import cv2
import numpy
import onnx
import onnxruntime
import openvino
from PIL import Image

# No shape depends on the data, and there is no control flow.
FORBIDDEN_OPERATORS = {"NonZero", "NonMaxSuppression", "Loop", "If", "Range", "MatMulInteger", "Mod"}


def run_onnx_runtime(path, images):
    return onnxruntime.InferenceSession(path).run(["boxes", "scores"], {"images": images})


def run_openvino(path, images):
    outputs = openvino.Core().compile_model(str(path), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(images)
    return outputs["boxes"], outputs["scores"]


def run_opencv(path, images):
    network = cv2.dnn.readNetFromONNX(str(path))
    network.setInput(images, "images")
    return network.forward(["boxes", "scores"])


TRANSFORMER_RUNTIMES = [run_onnx_runtime, run_openvino]
ALL_RUNTIMES = [*TRANSFORMER_RUNTIMES, run_opencv]


def export_static(run_checkrail, model, path, *flags):
    """Returns the metadata."""
    run_checkrail("export", model, "--static", "--out", path, *flags)
    graph = onnx.load(path)
    onnx.checker.check_model(graph, full_check=True)
    assert not FORBIDDEN_OPERATORS & {node.op_type for node in graph.graph.node}
    return {entry.key: entry.value for entry in graph.metadata_props}


def write_inputs(photos, metadata, directory):
    """Returns the paths of `photos` at the graph's input size, and their batch."""
    images = [Image.open(photo).convert("RGB").resize(json.loads(metadata["input_size"])) for photo in photos]
    paths = [directory / f"static-{index}.png" for index in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    return paths, numpy.ascontiguousarray(numpy.stack(images).transpose(0, 3, 1, 2), numpy.float32) / 255


def assert_among_candidates(outputs, predictions, score_tolerance=2e-3):
    """Each detection in `predictions` is a candidate of its image within 1 px, and none outscores the best."""
    for boxes, scores, prediction in zip(*outputs, predictions, strict=True):
        assert abs(scores.max() - prediction["boxes"][0]["score"]) < score_tolerance
        for expected in prediction["boxes"]:
            has_score = abs(scores[:, expected["class"]] - expected["score"]) < score_tolerance
            assert numpy.abs(boxes[has_score] - expected["box"]).max(1).min() < 1


def assert_static_export_matches(run_checkrail, model, photos, directory, runtimes, size=None):
    """`size` is the graph's WIDTHxHEIGHT, if the model has none of its own."""
    path = directory / "static.onnx"
    size_flags = ["--imgsz", size] if size else []
    paths, images = write_inputs(photos, export_static(run_checkrail, model, path, *size_flags), directory)
    flags = ["--conf", 0.001, "--precision", "f32", "--batch", len(paths), "--json", *size_flags]
    predictions = run_checkrail("predict", model, *paths, *flags)
    for run_model in runtimes:
        assert_among_candidates(run_model(path, images), predictions)
