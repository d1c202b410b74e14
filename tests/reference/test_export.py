"""An export gives the detections of `predict` in ONNX Runtime, and a static one in OpenVINO and OpenCV too."""

import numpy
import onnx
import onnxruntime
import pytest
import torch
from binaries import ROOT
from exported_model import ExportedModel
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static
from PIL import Image
from static_model import (
    ALL_RUNTIMES,
    TRANSFORMER_RUNTIMES,
    assert_among_candidates,
    assert_static_export_matches,
    export_static,
    run_onnx_runtime,
    write_inputs,
)
from torchvision.ops import batched_nms

# No model is trained at any of these sizes.
IMAGE_SIZES = [(333, 250), (97, 211), (640, 61), (1, 1)]
RANDOM_INIT_FLAGS = "--weights none --batch 2 --set optimiser=adamw --lr 0.001"
C4_FLAGS = f"--model frcnn-r50-c4 --backbone resnet18 --imgsz 120..200 --set proposals=40 --steps 6 {RANDOM_INIT_FLAGS}"
VGG_FLAGS = f"--model frcnn-vgg16 --imgsz 131 --set proposals=40 --set head_width=64 --steps 2 {RANDOM_INIT_FLAGS}"
SSD_FLAGS = f"--model ssd-mobilenet-v1 --imgsz 150x150 --set width_factor=0.5 --steps 12 {RANDOM_INIT_FLAGS}"


def write_resized_photos(data_root, output_directory):
    sources = sorted((data_root / "people/JPEGImages").iterdir())
    paths = []
    for index, size in enumerate(IMAGE_SIZES):
        paths.append(output_directory / f"{index}.png")
        Image.open(sources[index]).convert("RGB").resize(size).save(paths[-1])
    return paths


@pytest.mark.parametrize(
    "flags",
    [
        "--imgsz 150% --steps 12 --batch 2 --set tile=none",
        "--model frcnn-r18-fpn --imgsz 250 --steps 6 --batch 1 --set proposals=200",
        "--backbone vit-mini --imgsz 50% --steps 4 --batch 2 --set tile=none --set levels=[2,5] --set deepest_stage=5",
        f"{C4_FLAGS} --like od-api --set dilate=true --set padding=same",
        f"{C4_FLAGS} --like keras-frcnn",
        f"{VGG_FLAGS} --like tf-faster-rcnn",
        f"{SSD_FLAGS} --set padding=same",
        "--model lite --imgsz 200 --steps 12 --batch 2",
        "--model blitznet300 --backbone resnet18 --imgsz 150x130 --steps 12 --batch 2",
    ],
)
def test_detections_match_predict(run_checkrail, data_root, tmp_path, flags):
    run_directory = tmp_path / "run"
    mask_directory = tmp_path / "masks"
    images = write_resized_photos(data_root, tmp_path)
    train_flags = [*flags.split(), "--set", "detections=10", "--val", "none"]
    run_checkrail("train", data_root / "people", *train_flags, "--out", run_directory)
    mask_flags = ["--masks", mask_directory] if "blitznet" in flags else []
    predict_flags = ["--conf", 0.001, "--precision", "f32", "--json", *mask_flags]
    predictions = run_checkrail("predict", run_directory, *images, *predict_flags)
    model = ExportedModel(run_checkrail, run_directory, 0.001)
    assert sum(len(prediction["boxes"]) for prediction in predictions) >= 10
    for image, prediction in zip(images, predictions, strict=True):
        outputs = model.predict(image)
        model.assert_same_detections(outputs, prediction["boxes"])
        if mask_flags:
            assert (outputs["mask"] == numpy.array(Image.open(mask_directory / image.name))).mean() > 0.999
    model = ExportedModel(run_checkrail, run_directory, 1)
    model.assert_same_detections(model.predict(images[0]), [])
    runtimes = TRANSFORMER_RUNTIMES if "vit" in flags else ALL_RUNTIMES
    assert_static_export_matches(run_checkrail, run_directory, images[:2], tmp_path, runtimes, "170x140")


def test_a_trained_model_at_the_default_score_threshold(run_checkrail, data_root, get_trained_run, tmp_path):
    photo = tmp_path / "photo.png"
    blank = tmp_path / "blank.png"
    Image.open(min((data_root / "bccd/JPEGImages").iterdir())).resize((701, 433)).save(photo)
    Image.new("RGB", (300, 500), "white").save(blank)
    model = ExportedModel(run_checkrail, get_trained_run(18), 0.25)
    predictions = run_checkrail("predict", get_trained_run(18), photo, blank, "--precision", "f32", "--json")
    assert len(predictions[0]["boxes"]) > 5
    for image, prediction in zip([photo, blank], predictions, strict=True):
        model.assert_same_detections(model.predict(image), prediction["boxes"])


def test_an_export_runs_after_onnx_runtime_quantizes_it(run_checkrail, tmp_path):
    fixture = ROOT / "tests/fixtures/format-3"
    inputs = {"image": numpy.asarray(Image.open(min(fixture.glob("data/*.png"))).convert("RGB"))}

    class CalibrationImages(CalibrationDataReader):
        remaining_inputs = iter([inputs])

        def get_next(self):
            return next(self.remaining_inputs, None)

    paths = [tmp_path / "f32.onnx", tmp_path / "int8.onnx"]
    run_checkrail("export", fixture / "run", "--conf", 0.01, "--out", paths[0])
    quantize_static(
        *paths, CalibrationImages(), op_types_to_quantize=["Conv"], activation_type=QuantType.QUInt8, reduce_range=True
    )
    expected, actual = (onnxruntime.InferenceSession(path).run(["scores"], inputs)[0] for path in paths)
    assert actual[0] == pytest.approx(expected[0], abs=0.1)


def test_nms_on_a_static_export_gives_predict(run_checkrail, data_root, get_trained_run, tmp_path):
    run_directory = get_trained_run(18)
    photos = sorted((data_root / "bccd/JPEGImages").iterdir())[:1]
    metadata = export_static(run_checkrail, run_directory, tmp_path / "model.onnx", "--imgsz", "320x240")
    assert metadata["resize"] == "fit"
    paths, images = write_inputs(photos, metadata, tmp_path)
    [prediction] = run_checkrail("predict", run_directory, *paths, "--precision", "f32", "--json")
    [boxes], [scores] = run_onnx_runtime(tmp_path / "model.onnx", images)
    rows, classes = numpy.nonzero(scores > float(metadata["conf"]))
    kept = batched_nms(*map(torch.tensor, [boxes[rows], scores[rows, classes], classes]), float(metadata["iou"]))
    expected = [detection["box"] for detection in prediction["boxes"]]
    assert len(expected) > 5 and numpy.allclose(boxes[rows[kept]], expected, atol=1)


def test_a_static_export_in_f16(run_checkrail, tmp_path):
    fixture = ROOT / "tests/fixtures/format-3"
    metadata = export_static(run_checkrail, fixture / "run", tmp_path / "f16.onnx", "--half")
    weights = [tensor for tensor in onnx.load(tmp_path / "f16.onnx").graph.initializer if len(tensor.dims) == 4]
    assert {tensor.data_type for tensor in weights if tensor.dims[0] > 1} == {onnx.TensorProto.FLOAT16}
    paths, images = write_inputs(sorted(fixture.glob("data/*.png"))[:3], metadata, tmp_path)
    predictions = run_checkrail("predict", fixture / "run", *paths, "--conf", 0.1, "--precision", "f32", "--json")
    for run_model in ALL_RUNTIMES:
        assert_among_candidates(run_model(tmp_path / "f16.onnx", images), predictions, score_tolerance=0.01)


def test_a_tiled_export_merges_its_tiles_as_predict_does(run_checkrail, data_root, get_trained_run, tmp_path):
    photo = Image.open(min((data_root / "bccd/JPEGImages").iterdir()))
    paths = [tmp_path / f"{name}.png" for name in ["grid", "strip", "single", "blank"]]
    images = [photo, photo.crop((0, 0, 640, 200)), photo.crop((0, 0, 300, 300)), Image.new("RGB", (500, 400), "white")]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    flags = ["--imgsz", "50%", "--tile", 192, "--tile-overlap", 32]
    model = ExportedModel(run_checkrail, get_trained_run(18), 0.3, tmp_path, flags)
    predict_flags = ["--conf", 0.3, "--precision", "f32", "--json", *flags]
    predictions = run_checkrail("predict", get_trained_run(18), *paths, *predict_flags)
    assert len(predictions[0]["boxes"]) > 10
    for path, prediction in zip(paths, predictions, strict=True):
        model.assert_same_detections(model.predict(path), prediction["boxes"])
    metadata = export_static(run_checkrail, get_trained_run(18), tmp_path / "static.onnx", *flags)
    expected = {"resize": "tile", "imgsz": "50%", "input_size": "[192,192]", "tile_overlap": "32"}
    assert expected.items() <= metadata.items()
