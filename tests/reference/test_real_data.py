"""Real data sets load unmodified."""

import pytest
from outputs import get_error

VOC100_LABEL_PATHS = [
    "",
    "gts/pascalvoc_format",
    "gts/coco_format_v1",
    "gts/coco_format_v2/instances_v2.json",
    "gts/yolo_format",
    "gts/cvat_format",
]


@pytest.mark.parametrize("labels", VOC100_LABEL_PATHS)
def test_voc100_is_the_same_in_every_format(run_checkrail, data_root, labels):
    [report] = run_checkrail("check", data_root / "voc100" / labels, "--json")
    assert (report["images"], report["boxes"]) == (100, 273)
    # The exports from CVAT declare their own order.
    class_list = "voc.names" if labels in VOC100_LABEL_PATHS[:2] else "gts/yolo_format/obj.names"
    expected = (data_root / "voc100" / class_list).read_text().split()
    assert sorted(report["classes"]) == sorted(expected)
    assert report["classes"] == expected or "coco_format_v2" in labels
    assert all(finding["level"] != "skipped" for finding in report["findings"])


@pytest.mark.parametrize(
    ("path", "image_count", "box_count"),
    [
        ("bccd", 364, 4886),
        ("raccoon", 200, 217),
        ("raccoon/annotations", 200, 217),
        ("raccoon/data/train_labels.csv", 160, 173),
        ("raccoon/data/test.record", 40, 44),
        ("people", 200, 496),
        ("cat-faces", 244, 747),
    ],
)
def test_image_and_box_counts(run_checkrail, data_root, path, image_count, box_count):
    [report] = run_checkrail("check", data_root / path, "--json")
    assert (report["images"], report["boxes"]) == (image_count, box_count)


@pytest.mark.parametrize("name", ["bccd.csv", "bccd-keras-frcnn.txt"])
def test_box_lists(run_checkrail, data_root, name):
    rows = [line.split(",") for line in (data_root / "lists" / name).read_text().splitlines() if ".jpg" in line]
    [report] = run_checkrail("check", data_root / "lists" / name, "--images", data_root / "bccd/JPEGImages", "--json")
    empty_boxes = [finding for finding in report["findings"] if finding["code"] == "empty-box"]
    assert (report["images"], report["boxes"]) == (len({row[0] for row in rows}), len(rows) - len(empty_boxes))
    assert len(empty_boxes) <= 2 and report["classes"] == ["Platelets", "RBC", "WBC"]


@pytest.mark.parametrize(
    ("path", "image_count", "box_count"),
    [
        *(
            (f"coco_dataset/{name}", 2, 3)
            for name in ("coco", "coco_instances", "coco_person_keypoints", "coco_roboflow", "mmdet_coco")
        ),
        *((f"roboflow_dataset/{name}", 3, 4) for name in ("coco", "createml", "voc", "yolo", "yolo_obb")),
        ("cvat_dataset/for_images/export_project", 6, 6),
        ("cvat_dataset/for_images/export_task", 1, 1),
        ("cvat_dataset/for_video", 2, 1),
        ("tf_detection_api_dataset", 3, 3),
        ("voc_dataset/voc_dataset1", 1, 2),
        ("voc_dataset/voc_dataset3", 1, 1),
        ("yolo_dataset/annotations", 1, 2),
        ("yolo_dataset/labels", 2, 4),
        ("yolo_dataset/strict", 1, 2),
    ],
)
def test_exports_of_labeling_tools(run_checkrail, data_root, path, image_count, box_count):
    [report] = run_checkrail("check", data_root / "label-tools" / path, "--json")
    assert (report["images"], report["boxes"]) == (image_count, box_count)


@pytest.mark.parametrize(
    ("path", "error_code", "skipped_codes"),
    [
        ("coco_dataset/coco_captions", "no-boxes", set()),
        ("coco_dataset/coco_labels", "no-boxes", set()),
        ("roboflow_dataset/multiclass", "no-labels", set()),
        ("roboflow_dataset/tfrecord", "too-much-skipped", {"missing-image"}),
        ("voc_dataset/voc_dataset2", "too-much-skipped", {"missing-image"}),
    ],
)
def test_exports_without_boxes_or_images_are_errors(run_checkrail, data_root, path, error_code, skipped_codes):
    [report] = run_checkrail("check", data_root / "label-tools" / path, "--json", expected_status=1)
    assert get_error(report)["code"] == error_code
    assert {finding["code"] for finding in report["findings"] if finding["level"] == "skipped"} == skipped_codes
