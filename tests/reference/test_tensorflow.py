"""Checkpoints that TensorFlow and Keras wrote give the same detections in checkrail."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy
import pytest
import tensorflow as tf
from outputs import join_transfer_notes, parse_loaded_percentage, parse_unused_tensor_count, read_config, read_findings
from PIL import Image
from tf_models.faster_rcnn import run_od_api_faster_rcnn, run_tf_faster_rcnn
from tf_models.keras_frcnn import run_keras_frcnn
from tf_models.single_shot import run_blitznet, run_od_api_ssd
from tf_models.slim import Slim

CLASSES = ["zebra", "ant", "moth"]
PROPOSAL_COUNT = 40
DETECTION_COUNT = 20
FASTER_RCNN_SETTINGS = ["imgsz=100%", f"proposals={PROPOSAL_COUNT}"]


class Detection(NamedTuple):
    score: float
    label: str
    box: numpy.ndarray


def select_detections(candidates, classes, nms_threshold):
    """Returns the top `DETECTION_COUNT` detections after TensorFlow's per-class NMS."""
    detections = []
    for class_index, label in enumerate(classes):
        boxes = candidates.boxes[:, class_index]
        has_area = (boxes[:, 2:] - boxes[:, :2] >= 0.01).all(1)
        boxes = boxes[has_area]
        scores = numpy.asarray(candidates.scores)[has_area, class_index]
        keep_indices = tf.image.non_max_suppression(boxes, scores, DETECTION_COUNT, nms_threshold)
        detections += [Detection(scores[index], label, boxes[index]) for index in keep_indices]
    return sorted(detections, key=lambda detection: -detection.score)[:DETECTION_COUNT]


def find_box_distance(expected, actual_detections):
    """Returns the distance in pixels to the nearest actual detection with the label and score of `expected`."""
    distances = [
        abs(expected.box - actual["box"]).max()
        for actual in actual_detections
        if actual["label"] == expected.label and abs(actual["score"] - expected.score) < 1e-3
    ]
    return min(distances, default=numpy.inf)


@dataclass
class ImportChecker:
    run_checkrail: Callable
    photo_path: Path
    directory: Path
    classes: list[str]

    def write_dataset(self, size, classes=CLASSES):
        """Writes a data set of one photo of `size` with a box of each class, and returns the photo as a tensor."""
        self.classes = classes
        dataset = self.directory / "data"
        dataset.mkdir()
        Image.open(self.photo_path).resize(size).save(dataset / "photo.png")
        lines = [f"photo.png,{index},9,99,99,{name}\n" for index, name in enumerate(classes)]
        (dataset / "list.txt").write_text("".join(lines))
        return tf.constant(numpy.array(Image.open(dataset / "photo.png"))[None], tf.float32)

    def assert_same_detections(self, weights_path, candidates, nms_threshold, *settings):
        dataset = self.directory / "data"
        run_directory = self.directory / "run"
        settings = [f"weight_classes={json.dumps(self.classes)}", "optimiser=sgd", *settings]
        flags = [f"--set={setting}" for setting in settings]
        self.run_checkrail("train", dataset, "--weights", weights_path, *flags, "--steps", 0, "--out", run_directory)
        notes = join_transfer_notes(read_findings(run_directory))
        assert parse_loaded_percentage(notes) == 100 and parse_unused_tensor_count(notes) == 0, notes
        flags = ["--conf", 0, "--precision", "f32", "--json"]
        if read_config(run_directory).get("segment"):
            flags += ["--masks", self.directory / "masks"]
        [prediction] = self.run_checkrail("predict", run_directory, dataset / "photo.png", *flags)
        expected = select_detections(candidates, self.classes, nms_threshold)
        assert len(expected) >= 5 and expected[0].score - expected[-1].score > 1e-3
        distances = [find_box_distance(detection, prediction["boxes"]) for detection in expected]
        print(f"{len(distances)} detections within {max(distances):.1e} px")
        assert max(distances) < 0.1


@pytest.fixture
def checker(run_checkrail, data_root, tmp_path):
    return ImportChecker(run_checkrail, data_root / "raccoon/images/raccoon-1.jpg", tmp_path, CLASSES)


def read_variable_shapes(checkpoint_directory):
    rows = [line.split("\t") for line in (checkpoint_directory / "variables.tsv").read_text().splitlines()[1:]]
    return {name: json.loads(shape) for name, _, shape in rows}


def add_missing_variables(slim, checkpoint_directory):
    """Checks `slim`'s variables against a real checkpoint's, and adds its optimizer slots and unused layers."""
    shapes = read_variable_shapes(checkpoint_directory)
    assert all(shapes[name] == list(variable.shape) for name, variable in slim.variables.items())
    for name in shapes.keys() - slim.variables.keys():
        slim.create_variable(name, shapes[name])


def test_inspect_lists_real_checkpoints(run_checkrail, data_root):
    index_paths = sorted((data_root / "tf-checkpoints").rglob("*.index"))
    assert len(index_paths) == 16
    for index_path in index_paths:
        [listing] = run_checkrail("inspect", index_path.with_suffix(""), "--json")
        shapes = {name: tensor["shape"] for name, tensor in listing["tensors"].items()}
        assert shapes == read_variable_shapes(index_path.parent)
        if "small" in index_path.parts:
            [listing] = run_checkrail("inspect", index_path.parent, "--against", index_path, "--json")
            assert listing["difference"]["identical"] == len(listing["tensors"])


def test_checksum_errors_name_the_corrupt_file(run_checkrail, tmp_path):
    prefix = tmp_path / "model.ckpt-7"
    slim = Slim()
    slim.create_variable("layer/weights", [5, 7])
    slim.save_checkpoint(prefix)
    for suffix in ("data-00000-of-00001", "index"):
        path = tmp_path / f"model.ckpt-7.{suffix}"
        path.write_bytes(path.read_bytes()[:20] + b"x" + path.read_bytes()[21:])
        stderr = run_checkrail("inspect", prefix, "--against", prefix, expected_status=1)
        assert path.name in stderr and "checksum" in stderr


@pytest.mark.parametrize("stride", [16, 8])
def test_od_api_faster_rcnn(checker, data_root, tmp_path, stride):
    slim = Slim()
    classes = CLASSES[: 1 if stride == 16 else 3]
    image = checker.write_dataset((251, 182), classes)
    candidates = run_od_api_faster_rcnn(slim, image, len(classes), PROPOSAL_COUNT, stride)
    if stride == 16:
        add_missing_variables(slim, data_root / "tf-checkpoints/index-only/faster_rcnn_resnet50_user_hand")
    slim.save_checkpoint(tmp_path / "model.ckpt")
    dilation_settings = ["dilate=true", "rpn_dilation=2"] if stride == 8 else []
    checker.assert_same_detections(tmp_path / "model.ckpt", candidates, 0.6, *FASTER_RCNN_SETTINGS, *dilation_settings)


@pytest.mark.parametrize(
    ("checkpoint_name", "class_count"),
    [("ssd_mobilenet_v1_coco_2018_01_28", 90), ("ssd_mobilenet_v1_user_training", 2)],
)
def test_od_api_ssd(checker, data_root, tmp_path, checkpoint_name, class_count):
    slim = Slim(epsilon=1e-3)
    classes = [f"class{100 - index}" for index in range(class_count)]
    candidates = run_od_api_ssd(slim, checker.write_dataset((300, 300), classes), class_count)
    add_missing_variables(slim, data_root / "tf-checkpoints/index-only" / checkpoint_name)
    slim.save_checkpoint(tmp_path / "model.ckpt")
    checker.assert_same_detections(tmp_path, candidates, 0.6)


@pytest.mark.parametrize("scope", ["vgg_16", "resnet_v1_50"])
def test_tf_faster_rcnn(checker, tmp_path, scope):
    slim = Slim()
    candidates = run_tf_faster_rcnn(slim, checker.write_dataset((331, 242)), len(CLASSES), PROPOSAL_COUNT, scope)
    slim.save_checkpoint(tmp_path / "iter_10.ckpt")
    index_path = tmp_path / "iter_10.ckpt.index"
    checker.assert_same_detections(index_path, candidates, 0.3, *FASTER_RCNN_SETTINGS, "head_width=256")


@pytest.mark.parametrize("is_vgg", [True, False])
def test_keras_frcnn(checker, tmp_path, is_vgg):
    path = tmp_path / "model_frcnn.hdf5"
    candidates = run_keras_frcnn(path, checker.write_dataset((331, 242)), len(CLASSES), PROPOSAL_COUNT, is_vgg)
    checker.assert_same_detections(path, candidates, 0.5, *FASTER_RCNN_SETTINGS, "head_width=256")


@pytest.mark.parametrize(("side", "has_stride4_level"), [(300, True), (512, False)])
def test_blitznet(checker, tmp_path, side, has_stride4_level):
    slim = Slim()
    candidates = run_blitznet(slim, checker.write_dataset((side, side)), len(CLASSES), has_stride4_level)
    slim.save_checkpoint(tmp_path / "model.ckpt-1000")
    (tmp_path / "data/SegmentationClass").mkdir()
    Image.new("L", (side, side)).save(tmp_path / "data/SegmentationClass/photo.png")
    checker.assert_same_detections(tmp_path / "model.ckpt-1000", candidates, 0.45)
    actual_mask = numpy.array(Image.open(tmp_path / "masks/photo.png"))
    assert len(numpy.unique(candidates.mask)) > 1 and (actual_mask == candidates.mask).mean() > 0.9995
