"""`eval` gives pycocotools' metrics for the detections of `predict`."""

import json
from typing import NamedTuple
from xml.etree import ElementTree

import numpy
import pytest
from outputs import read_config
from pycocotools import mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

CONF = 0.4
CLASSES = ["Platelets", "RBC", "WBC"]


class VocAp(NamedTuple):
    all_points: float
    eleven_points: float


def create_annotation(image_id, label, corners):
    x1, y1, x2, y2 = corners
    width = x2 - x1
    height = y2 - y1
    bbox = [x1, y1, width, height]
    return {"image_id": image_id, "category_id": CLASSES.index(label), "bbox": bbox, "area": width * height}


def read_voc_annotations(path, image_id):
    for element in ElementTree.parse(path).findall("object"):
        corners = [float(element.findtext(f"bndbox/{tag}")) for tag in ("xmin", "ymin", "xmax", "ymax")]
        yield create_annotation(image_id, element.findtext("name"), corners)


def compute_voc_ap(annotations, detections, category_id):
    """Follows the VOC development kit, with crowd annotations as its difficult objects."""
    annotations = [annotation for annotation in annotations if annotation["category_id"] == category_id]
    detections = [detection for detection in detections if detection["category_id"] == category_id]
    is_true_positive = []
    matched_ids = set()
    for detection in sorted(detections, key=lambda detection: -detection["score"]):
        candidates = [annotation for annotation in annotations if annotation["image_id"] == detection["image_id"]]
        ious = mask.iou([detection["bbox"]], [candidate["bbox"] for candidate in candidates], [0] * len(candidates))
        match = candidates[ious.argmax()] if candidates and ious.max() > 0.5 else None
        if match is None:
            is_true_positive.append(False)
        elif not match["iscrowd"]:
            is_true_positive.append(match["id"] not in matched_ids)
            matched_ids.add(match["id"])
    true_positive_counts = numpy.cumsum(is_true_positive)
    recall = true_positive_counts / sum(not annotation["iscrowd"] for annotation in annotations)
    precision = true_positive_counts / numpy.arange(1, len(is_true_positive) + 1)
    precision = numpy.maximum.accumulate(precision[::-1])[::-1]
    return VocAp(
        all_points=(precision * numpy.diff(recall, prepend=0)).sum(),
        eleven_points=numpy.mean([precision[recall >= tenths / 10].max(initial=0) for tenths in range(11)]),
    )


def count_threshold_scores(evaluator, category_ids):
    """Counts pycocotools' matches at an IoU of 0.5 among the detections above CONF."""
    true_count = detection_count = object_count = 0
    for entry in filter(None, evaluator.evalImgs):
        if entry["category_id"] in category_ids and entry["aRng"] == evaluator.params.areaRng[0]:
            is_counted = (numpy.array(entry["dtScores"]) > CONF) & ~entry["dtIgnore"][0].astype(bool)
            true_count += (entry["dtMatches"][0][is_counted] > 0).sum()
            detection_count += is_counted.sum()
            object_count += (entry["gtIgnore"] == 0).sum()
    return {
        "precision": true_count / max(detection_count, 1),
        "recall": true_count / object_count,
        "f1": 2 * true_count / (detection_count + object_count),
        "instances": object_count,
    }


@pytest.fixture(scope="module")
def image_paths(data_root):
    """The images of BCCD's test split."""
    names = (data_root / "bccd/ImageSets/Main/test.txt").read_text().split()
    return [data_root / f"bccd/JPEGImages/{name}.jpg" for name in names]


@pytest.fixture(scope="module")
def run_directory(run_checkrail, data_root, tmp_path_factory):
    """The default model, trained on BCCD until it has both true and false positives."""
    directory = tmp_path_factory.mktemp("run")
    flags = ["--imgsz", 256, "--steps", 80, "--batch", 2, "--val", "none"]
    run_checkrail("train", data_root / "bccd", *flags, "--out", directory)
    return directory


@pytest.fixture(scope="module")
def predictions(run_checkrail, run_directory, image_paths):
    score_threshold = read_config(run_directory)["score_threshold"]
    return run_checkrail("predict", run_directory, *image_paths, "--conf", score_threshold, "--json")


@pytest.mark.parametrize("crowd_interval", [None, 7])
def test_average_precision(run_checkrail, run_directory, data_root, image_paths, predictions, tmp_path, crowd_interval):
    bccd = data_root / "bccd"
    annotations = [
        annotation
        for image_id, path in enumerate(image_paths)
        for annotation in read_voc_annotations(bccd / f"Annotations/{path.stem}.xml", image_id)
        if annotation["area"] > 0
    ]
    for annotation_id, annotation in enumerate(annotations, 1):
        annotation.update(id=annotation_id, iscrowd=int(bool(crowd_interval) and annotation_id % crowd_interval == 0))
    images = [
        {"id": image_id, "file_name": str(path.resolve()), "width": 640, "height": 480}
        for image_id, path in enumerate(image_paths)
    ]
    categories = [{"id": category_id, "name": name} for category_id, name in enumerate(CLASSES)]
    labels = tmp_path / "labels.json"
    labels.write_text(json.dumps({"info": {}, "images": images, "annotations": annotations, "categories": categories}))

    data_arguments = [labels] if crowd_interval else [bccd, "--split", "test"]
    [actual] = run_checkrail("eval", run_directory, *data_arguments, "--conf", CONF, "--json")
    detections = [
        create_annotation(image_id, detection["label"], detection["box"]) | {"score": detection["score"]}
        for image_id, prediction in enumerate(predictions)
        for detection in prediction["boxes"]
    ]
    (tmp_path / "results.json").write_text(json.dumps(detections))
    [from_results] = run_checkrail("eval", tmp_path / "results.json", labels, "--conf", CONF, "--json")
    ground_truth = COCO(labels)
    evaluator = COCOeval(ground_truth, ground_truth.loadRes(detections), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    expected_ap, expected_ap50 = evaluator.stats[:2]
    print(f"errors: AP {abs(actual['ap'] - expected_ap):.1e}, AP50 {abs(actual['ap50'] - expected_ap50):.1e}")
    assert actual["ap50"] > 0.1, "a comparison of scores near zero would be vacuous"
    assert [actual["ap"], actual["ap50"]] == pytest.approx([expected_ap, expected_ap50], abs=1e-3)
    assert min(evaluator.stats[:6]) >= 0, "the data must have objects of each size"
    expected = dict(zip(["ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large"], evaluator.stats, strict=False))
    expected |= count_threshold_scores(evaluator, range(len(CLASSES)))
    for scores in [actual, from_results]:
        assert {key: scores[key] for key in expected} == pytest.approx(expected, abs=1e-3)
    for category_id, name in enumerate(CLASSES):
        expected = count_threshold_scores(evaluator, [category_id])
        assert {key: actual["per_class"][name][key] for key in expected} == pytest.approx(expected, abs=1e-3)
        precision = evaluator.eval["precision"][:, :, category_id, 0, -1]
        scores = actual["per_class"][name]
        assert [scores["ap"], scores["ap50"]] == pytest.approx([precision.mean(), precision[0].mean()], abs=1e-3)
        voc_ap = compute_voc_ap(annotations, detections, category_id)
        assert scores["voc_ap"] == pytest.approx(voc_ap.all_points, abs=1e-3)
        assert scores["voc07_ap"] == pytest.approx(voc_ap.eleven_points, abs=1e-3)
