"""Runs checkrail's ONNX exports in ONNX Runtime."""

import json

import numpy
import onnx
import onnxruntime
from PIL import Image


class ExportedModel:
    def __init__(self, run_checkrail, model, score_threshold, output_directory=None, flags=()):
        """`model` is a run directory, which is the default `output_directory`, or any other MODEL of `export`."""
        path = (output_directory or model) / "model.onnx"
        run_checkrail("export", model, "--out", path, "--conf", score_threshold, *flags)
        onnx.checker.check_model(path, full_check=True)
        self.session = onnxruntime.InferenceSession(path)
        self.class_names = json.loads(self.session.get_modelmeta().custom_metadata_map["names"])

    def predict(self, image_path):
        """Returns the outputs by name."""
        names = [output.name for output in self.session.get_outputs()]
        return dict(zip(names, self.session.run(None, {"image": numpy.array(Image.open(image_path))}), strict=True))

    def assert_same_detections(self, outputs, expected_detections):
        assert outputs["boxes"].shape == (len(expected_detections), 4)
        assert numpy.allclose(outputs["scores"], [expected["score"] for expected in expected_detections], atol=2e-3)
        labels = numpy.array([self.class_names[label] for label in outputs["labels"]])
        for expected in expected_detections:
            distances = numpy.abs(outputs["boxes"] - expected["box"]).max(1)
            assert distances[labels == expected["label"]].min() < 0.5
