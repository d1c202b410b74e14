"""Compares a trained model's speed and AP in checkrail with those of its export in ONNX Runtime, in f32 and in int8.

A prediction goes from one image file to the boxes that score above checkrail's default threshold.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy
import onnx
import onnxruntime
from coco_scores import Predictions, compute_scores, parse_predictions
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static
from PIL import Image
from prediction_timing import create_session, run_checkrail, time_predictors
from processes import CHECKRAIL, RELEASE_DIRECTORY, Process, measure_command, temporary_directory
from tables import print_header, print_row

# That of time_predictions.rs.
SCORE_THRESHOLD = 0.25
CALIBRATION_IMAGE_COUNT = 32
TIMED_IMAGE_COUNT = 5


def read_inputs(path: Path) -> dict[str, numpy.ndarray]:
    return {"image": numpy.asarray(Image.open(path).convert("RGB"))}


class CalibrationImages(CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, paths: list[Path]) -> None:
        self.inputs = map(read_inputs, paths)

    def get_next(self) -> dict[str, numpy.ndarray] | None:
        return next(self.inputs, None)


def list_layer_nodes(graph: onnx.GraphProto) -> list[str]:
    """Returns the names of the convolutions, the linear layers, and the operators that only their outputs feed. The
    arithmetic on pixels and boxes stays in f32."""
    weights = {tensor.name for tensor in graph.initializer}
    layer_outputs: set[str] = set()
    names = []
    for node in graph.node:
        is_layer = node.op_type in ("Conv", "Gemm", "MatMul") and node.input[1] in weights
        if is_layer or (node.op_type in ("Add", "Relu", "Clip", "MaxPool") and node.input[0] in layer_outputs):
            layer_outputs.update(node.output)
            names.append(node.name)
    return names


def quantize_model(input_path: Path, calibration_paths: list[Path], output_path: Path) -> None:
    model = onnx.load(input_path)
    for index, node in enumerate(model.graph.node):
        node.name = f"node{index}"
    # Without VNNI, ONNX Runtime needs `reduce_range`: its products of 8-bit values would saturate.
    has_vnni = "vnni" in Path("/proc/cpuinfo").read_text()
    quantize_static(
        model,
        output_path,
        CalibrationImages(calibration_paths),
        nodes_to_quantize=list_layer_nodes(model.graph),
        per_channel=True,
        reduce_range=not has_vnni,
        activation_type=QuantType.QUInt8,
    )


def predict_with_session(session: onnxruntime.InferenceSession, classes: list[str], paths: list[Path]) -> Predictions:
    return {
        path.stem: [
            {"box": box.tolist(), "score": float(score), "label": classes[label]}
            for box, score, label in zip(*session.run(["boxes", "scores", "labels"], read_inputs(path)), strict=True)
        ]
        for path in paths
    }


def compare_runtimes(model: Path, coco_directory: Path, directory: Path) -> None:
    """`directory` is for temporary files."""
    image_directory = coco_directory / "images/test"
    paths = sorted(image_directory.iterdir())
    flags = [f"--conf={SCORE_THRESHOLD}"]
    measure_command(CHECKRAIL, "export", model, *flags, "--out", directory / "f32.onnx")
    calibration_paths = sorted((coco_directory / "images/train").iterdir())[:CALIBRATION_IMAGE_COUNT]
    quantize_model(directory / "f32.onnx", calibration_paths, directory / "int8.onnx")
    sessions = {dtype: create_session(directory / f"{dtype}.onnx") for dtype in ("f32", "int8")}
    classes = json.loads(sessions["f32"].get_modelmeta().custom_metadata_map["names"])
    output = measure_command(CHECKRAIL, "predict", model, image_directory, *flags, "--device=cpu", "--json")
    predictions = {"checkrail": parse_predictions(output.stdout)}
    worker = Process(RELEASE_DIRECTORY / "examples/time-predictions", model)

    def predict_with_checkrail(images: list[Path]) -> None:
        for image in images:
            run_checkrail(worker, [image])

    predictors: dict[str, Callable[[list[Path]], object]] = {"checkrail": predict_with_checkrail}
    for dtype, session in sessions.items():
        predictors[dtype] = partial(predict_with_session, session, classes)
        predictions[dtype] = predict_with_session(session, classes, paths)
    seconds = time_predictors(predictors, paths[:TIMED_IMAGE_COUNT])
    worker.wait()
    print_row(
        model.name,
        f"{1e3 * seconds['checkrail'] / TIMED_IMAGE_COUNT:.0f} ms",
        *(f"{seconds[dtype] / seconds['checkrail']:.2f}x" for dtype in sessions),
        *(
            f"{compute_scores(coco_directory / 'annotations/instances_test.json', boxes).ap:.3f}"
            for boxes in predictions.values()
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path, help="the models' data set, which must have train and test splits")
    parser.add_argument("models", nargs="+", type=Path, help="run directories")
    arguments = parser.parse_args()
    print_header("Model", "Prediction time", "Over f32", "Over int8", "AP", "AP in f32", "AP in int8")
    with temporary_directory() as coco_directory:
        measure_command(CHECKRAIL, "convert", arguments.dataset, "--format=coco", "--out", coco_directory)
        for model in arguments.models:
            with temporary_directory() as directory:
                compare_runtimes(model, coco_directory, directory)


if __name__ == "__main__":
    main()
