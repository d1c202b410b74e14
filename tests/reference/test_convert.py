"""Other tools load what `convert` writes."""

import json
import os
from collections import Counter
from pathlib import Path

import numpy
import pytest
from pycocotools.coco import COCO

# Ultralytics reads these on import.
os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}


@pytest.fixture
def get_converted(run_checkrail, data_root, tmp_path):
    """A function from the name of a data set and a format to the converted directory."""

    def convert(name, label_format):
        output_directory = tmp_path / name / label_format
        run_checkrail("convert", data_root / name, "--format", label_format, "--out", output_directory)
        return output_directory

    return convert


def read_coco_boxes(directory):
    """Returns the rows (class index, x1, y1, x2, y2) by split and stem, and the class names."""
    boxes = {}
    for path in sorted((directory / "annotations").iterdir()):
        labels = COCO(path)
        for image_id, image in labels.imgs.items():
            rows = [[entry["category_id"] - 1, *entry["bbox"]] for entry in labels.imgToAnns[image_id]]
            rows = [[index, x, y, x + width, y + height] for index, x, y, width, height in rows]
            boxes[path.stem.removeprefix("instances_"), Path(image["file_name"]).stem] = rows
    return boxes, [category["name"] for category in labels.dataset["categories"]]


def sort_rows(rows):
    return sorted(rows, key=lambda row: numpy.round(row).tolist())


def assert_same_boxes(actual, expected):
    assert actual.keys() == expected.keys()
    for key, rows in expected.items():
        assert numpy.allclose(sort_rows(actual[key]), sort_rows(rows), atol=0.02), key


def test_pycocotools_reads_the_counts_of_check(run_checkrail, data_root, get_converted):
    [report] = run_checkrail("check", data_root / "bccd", "--weights", "none", "--json")
    boxes, classes = read_coco_boxes(get_converted("bccd", "coco"))
    assert (classes, sum(map(len, boxes.values()))) == (report["classes"], report["boxes"])
    assert Counter(split for split, _ in boxes) == report["splits"]


def test_pycocotools_reads_the_original_masks(data_root, get_converted):
    original = COCO(next((data_root / "facades-seg").rglob("*val*.json")))
    converted = COCO(get_converted("facades-seg", "coco") / "annotations/instances_val.json")
    pixel_counts = [
        sorted(labels.annToMask(entry).sum() for entry in labels.anns.values()) for labels in [converted, original]
    ]
    assert numpy.allclose(*pixel_counts, rtol=0.01)


def test_ultralytics_reads_yolo(get_converted, tmp_path, monkeypatch):
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    from ultralytics.data import utils
    from ultralytics.data.dataset import YOLODataset

    expected, classes = read_coco_boxes(get_converted("bccd", "coco"))
    data = utils.check_det_dataset(str(get_converted("bccd", "yolo") / "data.yaml"), autodownload=False)
    assert list(data["names"].values()) == classes
    actual = {}
    for split in ["train", "val", "test"]:
        for label in YOLODataset(data[split], data=data, augment=False).labels:
            centers, sizes = (label["bboxes"][:, start : start + 2] * label["shape"][::-1] for start in [0, 2])
            rows = numpy.hstack([label["cls"], centers - sizes / 2, centers + sizes / 2])
            actual[split, Path(label["im_file"]).stem] = rows
    assert_same_boxes(actual, expected)


@pytest.mark.parametrize(
    ("label_format", "importer"), [("coco", "coco"), ("voc", "voc"), ("cvat", "cvat"), ("yolo", "yolo")]
)
def test_datumaro_reads_each_of_its_formats(get_converted, label_format, importer):
    import datumaro

    expected, classes = read_coco_boxes(get_converted("bccd", "coco"))
    dataset = datumaro.Dataset.import_from(str(get_converted("bccd", label_format)), importer)
    names = [label.name for label in dataset.categories()[datumaro.AnnotationType.label]]
    actual = {}
    for item in dataset:
        assert Path(item.media.path).is_file()
        rows = [[classes.index(names[entry.label]), *entry.points] for entry in item.annotations]
        actual[item.subset, item.id] = rows
    assert_same_boxes(actual, expected)


def test_label_studio_tasks_name_their_configuration(get_converted):
    directory = get_converted("bccd", "label-studio")
    [region, *_] = json.loads((directory / "val.json").read_text())[0]["annotations"][0]["result"]
    assert f'name="{region["from_name"]}" toName="{region["to_name"]}"' in (directory / "label_config.xml").read_text()
