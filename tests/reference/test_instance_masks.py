"""Instance masks agree with pycocotools, torchvision's Mask R-CNN, the rfdetr package and ONNX Runtime."""

import json
from unittest import mock

import numpy
import pytest
import torch
from exported_model import ExportedModel
from gradient_comparison import ReluMaskOverride, compute_max_relative_error, dump_step
from models.faster_rcnn_fpn import load_faster_rcnn_fpn
from models.rf_detr_package import RfDetrPackageReference
from outputs import read_config
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from test_rf_detr import (
    QUERY_COUNT,
    ZERO_GRADIENT_PATTERN,
    assert_loaded_completely,
    convert_tensors,
    train_from_checkpoint,
)
from test_torchvision import compute_torchvision_losses, get_gradients, predict_with_torchvision
from transformer_comparison import (
    CLASS_NAMES,
    assert_same_detections,
    assert_same_step,
    select_score_threshold,
    write_dataset,
    write_photos,
)

# They have the boxes of `YOLO_LABELS`.
YOLO_POLYGONS = [
    "2 0.34 0.2 0.7 0.35 0.5 0.7\n0 0.1 0.535 0.5 0.6 0.3 0.7 0.45 0.865\n2 0.795 0.115 0.905 0.2 0.8 0.285\n",
    "1 0.12 0.24 0.82 0.3 0.4 0.5 0.7 0.86 0.2 0.8\n",
    "",
]


def write_polygon_dataset(data_root, sizes, output_directory):
    write_dataset(data_root, sizes, output_directory)
    for index, labels in enumerate(YOLO_POLYGONS):
        (output_directory / f"{index}.txt").write_text(labels)
    return output_directory


def compute_iou(first, second):
    return ((first & second).sum() + 1e-9) / ((first | second).sum() + 1e-9)


def decode_masks(detections):
    return [coco_mask.decode(detection["segmentation"]).astype(bool) for detection in detections]


def find_nearest_index(boxes, scores, detection):
    distances = numpy.abs(numpy.asarray(boxes) - detection["box"]).max(1)
    return (distances + 100 * numpy.abs(numpy.asarray(scores) - detection["score"])).argmin()


def assert_same_exported_masks(run_checkrail, model, paths, score_threshold):
    predictions = run_checkrail("predict", model, *paths, "--conf", score_threshold, "--precision", "f32", "--json")
    exported_model = ExportedModel(run_checkrail, model, score_threshold, paths[0].parent)
    pixel_count = 0
    for path, prediction in zip(paths, predictions, strict=True):
        outputs = exported_model.predict(path)
        exported_model.assert_same_detections(outputs, prediction["boxes"])
        for detection, mask in zip(prediction["boxes"], decode_masks(prediction["boxes"]), strict=True):
            index = find_nearest_index(outputs["boxes"], outputs["scores"], detection)
            assert compute_iou(outputs["masks"][index] > 0, mask) >= 0.99
            pixel_count += mask.sum()
    assert pixel_count > 1000, "a comparison of empty masks would be vacuous"
    outputs = ExportedModel(run_checkrail, model, 1, paths[0].parent).predict(paths[0])
    assert outputs["masks"].shape == (0, *Image.open(paths[0]).size[::-1])


@pytest.fixture(scope="module")
def facade_run(run_checkrail, data_root, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    flags = ["--imgsz", 256, "--steps", 120, "--batch", 2, "--val", "none", "--lr", 0.001]
    run_checkrail("train", data_root / "facades-seg", *flags, "--out", directory)
    return directory


def test_rasterized_polygons_and_rle_equal_pycocotools(run_checkrail, data_root, tmp_path):
    """The step's targets are the data's masks. Each real polygon is read as it is, and in both forms of RLE."""
    labels = COCO(data_root / "facades-seg/annotations/instances_val.json")
    images = list(labels.imgs.values())[:4]
    annotations = []
    expected = []
    for image in images:
        image["file_name"] = str(data_root.resolve() / "facades-seg/images/val" / image["file_name"])
        for annotation in labels.imgToAnns[image["id"]]:
            rle = labels.annToRLE(annotation)
            flags = numpy.concatenate([[0], coco_mask.decode(rle).flatten("F"), [2]])
            lengths = numpy.diff(numpy.flatnonzero(numpy.diff(flags)), prepend=0).tolist()
            compressed = {**rle, "counts": rle["counts"].decode()}
            for segmentation in (annotation["segmentation"], compressed, {**rle, "counts": lengths}):
                annotations.append({**annotation, "id": len(annotations), "segmentation": segmentation})
                expected.append(compressed["counts"])
    label_path = tmp_path / "labels.json"
    label_path.write_text(json.dumps({**labels.dataset, "images": images, "annotations": annotations}))
    flags = ["--model", "lite", "--backbone", "mini", "--weights", "none", "--steps", 0, "--val", "none"]
    run_checkrail("train", label_path, *flags, "--out", tmp_path / "run")
    step = dump_step(tmp_path / "run", label_path, tmp_path / "step")
    actual = [rle["counts"] for targets in step.targets for rle in targets["masks"]]
    assert len(expected) > 200
    assert sorted(actual) == sorted(expected)


@pytest.mark.parametrize("crowd_interval", [None, 7])
def test_mask_ap_equals_pycocotools(run_checkrail, data_root, facade_run, tmp_path, crowd_interval):
    image_directory = data_root / "facades-seg/images/val"
    labels = json.loads((data_root / "facades-seg/annotations/instances_val.json").read_text())
    for annotation in labels["annotations"]:
        annotation["iscrowd"] = int(bool(crowd_interval) and annotation["id"] % crowd_interval == 0)
    label_path = tmp_path / "labels.json"
    label_path.write_text(json.dumps(labels))
    result_path = tmp_path / "results.json"
    flags = ["--conf", read_config(facade_run)["score_threshold"], "--max-det", 100]
    run_checkrail("predict", facade_run, image_directory, *flags, "--coco", result_path, "--ids", label_path)
    [actual] = run_checkrail("eval", facade_run, label_path, "--images", image_directory, "--max-det", 100, "--json")
    ground_truth = COCO(label_path)
    evaluator = COCOeval(ground_truth, ground_truth.loadRes(str(result_path)), "segm")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    assert actual["mask_ap50"] > 0.05, "a comparison of scores near zero would be vacuous"
    assert [actual["mask_ap"], actual["mask_ap50"]] == pytest.approx(evaluator.stats[:2], abs=1e-6)


def test_polygons_fill_their_masks(run_checkrail, data_root, facade_run):
    [prediction] = run_checkrail("predict", facade_run, min((data_root / "facades-seg/images/val").iterdir()), "--json")
    detections = [detection for detection in prediction["boxes"] if detection["polygon"]]
    polygons = [numpy.ravel(detection["polygon"]).tolist() for detection in detections]
    filled_masks = coco_mask.decode(coco_mask.frPyObjects(polygons, 640, 640)).transpose(2, 0, 1) > 0
    ious = [*map(compute_iou, filled_masks, decode_masks(detections))]
    assert len(ious) >= 5 and numpy.median(ious) > 0.97


def paste_masks_exactly(probabilities, boxes, image_size):
    """Samples each mask at the pixel centers of its box. torchvision's own function rounds the box to whole pixels."""
    rows, columns = torch.meshgrid(*(torch.arange(side) + 0.5 for side in image_size), indexing="ij")
    starts, ends = boxes[:, None, None, :2], boxes[:, None, None, 2:]
    grid = 2 * (torch.stack([columns, rows], -1) - starts) / (ends - starts) - 1
    logits = torch.nn.functional.grid_sample(
        probabilities.logit(1e-7), grid, padding_mode="border", align_corners=False
    )
    return logits.sigmoid() * (grid.abs() < 1).all(-1)[:, None]


def test_mask_rcnn_has_the_losses_gradients_and_masks_of_torchvision(run_checkrail, data_root, tmp_path):
    dataset = write_polygon_dataset(data_root, [(320, 240)] * 3, tmp_path / "data")
    (dataset / "2.png").unlink()
    (dataset / "2.txt").unlink()
    run_directory = tmp_path / "run"
    flags = ["--model", "frcnn-r18-fpn", "--imgsz", 320, "--val", "none"]
    run_checkrail(
        "train",
        dataset,
        *flags,
        "--steps",
        12,
        "--set=warmup_steps=0",
        "--set=regions=64",
        "--out",
        tmp_path / "trained",
    )
    model = load_faster_rcnn_fpn("resnet18", tmp_path / "trained/best.safetensors", 240, 320)
    # torchvision's published files have the layer names from before its version 0.13.
    state = model.state_dict()
    for index in range(4):
        for part in ("weight", "bias"):
            state[f"roi_heads.mask_head.mask_fcn{index + 1}.{part}"] = state.pop(
                f"roi_heads.mask_head.{index}.0.{part}"
            )
    torch.save(state, tmp_path / "model.pth")
    flags = ["--weights", tmp_path / "model.pth", "--set", f"weight_classes={json.dumps(CLASS_NAMES)}", "--imgsz", 320]
    run_checkrail("train", dataset, *flags, "--val", "none", "--steps", 0, "--out", run_directory)

    step = dump_step(run_directory, dataset, tmp_path / "step", "precision=f32")
    with ReluMaskOverride(step.relu_outputs):
        losses = compute_torchvision_losses(model, dataset, step)
        sum(losses.values()).backward()
    gradient_error, parameter_name = compute_max_relative_error(step.gradients, get_gradients(model))
    print(f"mask loss {step.losses['mask']} and {losses['loss_mask'].item()}; gradients within {gradient_error:.1e}")
    assert step.losses["mask"] == pytest.approx(losses["loss_mask"].item(), rel=1e-3)
    assert gradient_error < 1e-3, parameter_name

    with mock.patch("torchvision.models.detection.transform.paste_masks_in_image", paste_masks_exactly):
        expected = predict_with_torchvision(model, dataset / "0.png")
    [prediction] = run_checkrail(
        "predict", run_directory, dataset / "0.png", "--conf", 0.05, "--precision=f32", "--json"
    )
    indices = [find_nearest_index(expected["boxes"], expected["scores"], box) for box in prediction["boxes"]]
    expected_masks = expected["masks"][indices, 0].numpy() > 0.5
    assert expected_masks.sum() > 1000
    assert compute_iou(expected_masks, numpy.array(decode_masks(prediction["boxes"]))) > 0.99
    threshold = select_score_threshold(prediction["boxes"], 60, 90)
    assert_same_exported_masks(run_checkrail, run_directory, [dataset / "0.png"], threshold)


def test_auto_exports_its_masks(run_checkrail, data_root, facade_run, tmp_path):
    paths = [tmp_path / "0.png", tmp_path / "1.png"]
    for source, size, path in zip(
        sorted((data_root / "facades-seg/images/val").iterdir()), [(701, 433), (97, 211)], paths, strict=False
    ):
        Image.open(source).resize(size).save(path)
    assert_same_exported_masks(run_checkrail, facade_run, paths, 0.25)


@pytest.mark.parametrize(
    "flags",
    [
        "--model lite --imgsz 160 --set mask_per_class=true",
        "--model detr-r50 --backbone mini --weights none --imgsz 160 --set encoder_layers=1 --set decoder_layers=1",
    ],
)
def test_other_models_export_their_masks(run_checkrail, data_root, tmp_path, flags):
    flags = [*flags.split(), "--steps", 10, "--batch", 2, "--val", "none", "--set", "detections=10"]
    run_checkrail("train", data_root / "facades-seg", *flags, "--out", tmp_path / "run")
    paths = write_photos(data_root, [(333, 250), (97, 211)], tmp_path)
    assert_same_exported_masks(run_checkrail, tmp_path / "run", paths, 0.001)


def replay_points(points):
    """Returns a replacement of `torch.rand` that gives the package the pool of points that checkrail drew."""

    def get_points(mask_count, point_count, _, device=None):
        # The last thirteenth of the pool is the uniform points.
        is_uniform = 6 * point_count < len(points)
        return (points[-point_count:] if is_uniform else points[:point_count]).repeat(mask_count, 1, 1)

    return get_points


def test_rf_detr_seg_has_the_masks_losses_and_gradients_of_the_package(run_checkrail, data_root, tmp_path):
    reference = RfDetrPackageReference("seg-nano", CLASS_NAMES, resolution=96, num_queries=QUERY_COUNT, group_detr=3)
    reference.randomize()
    checkpoint = tmp_path / "checkpoint.pth"
    reference.save_checkpoint(checkpoint)
    paths = write_photos(data_root, [(96, 96), (61, 200)], tmp_path / "photos")
    expected = reference.detect(Image.open(paths[0]), 1e-3)
    threshold = select_score_threshold(expected, 10, 15)
    [prediction] = run_checkrail("predict", checkpoint, paths[0], "--conf", threshold, "--precision", "f32", "--json")
    assert assert_same_detections(prediction["boxes"], expected, threshold) < 1e-3
    boxes, scores = ([detection[key] for detection in expected] for key in ("box", "score"))
    for detection, mask in zip(prediction["boxes"], decode_masks(prediction["boxes"]), strict=True):
        assert compute_iou(expected[find_nearest_index(boxes, scores, detection)]["mask"], mask) > 0.995
    assert_same_exported_masks(run_checkrail, checkpoint, paths, threshold)

    dataset = write_polygon_dataset(data_root, [(96, 96)] * 3, tmp_path / "data")
    run_directory = train_from_checkpoint(run_checkrail, checkpoint, dataset, tmp_path / "run", "--steps", 0)
    assert_loaded_completely(run_directory, reference.model.state_dict(), "seg-nano")
    points = torch.tensor(dump_step(run_directory, dataset, tmp_path / "step").samples["mask_points"])
    with mock.patch("torch.rand", replay_points(points)):
        assert_same_step(run_directory, dataset, reference, convert_tensors, ZERO_GRADIENT_PATTERN)
