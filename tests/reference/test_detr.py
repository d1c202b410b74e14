"""`detr-r50` has the detections, losses and gradients of transformers, with facebook/detr-resnet-50's weights."""

import shutil

import pytest
from exported_model import ExportedModel
from huggingface_hub import hf_hub_download
from models.detr import HUB_NAME, DetrReference
from outputs import read_config
from PIL import Image
from safetensors.torch import load_file
from static_model import TRANSFORMER_RUNTIMES, assert_static_export_matches
from transformer_comparison import (
    CLASS_NAMES,
    UNFROZEN_FLAGS,
    assert_equal_tensors,
    assert_same_detections,
    assert_same_step,
    rename_tensors,
    select_score_threshold,
    write_dataset,
    write_photos,
)

# From the names in the hub's file, and those of transformers' modules, to checkrail's.
SUBSTITUTIONS = {
    r"^model\.": "",
    r"^backbone\.(conv_encoder\.)?model\.": "backbone.body.",
    r"\.out_proj\.": ".o_proj.",
    r"(\d)\.(fc\d)": r"\1.mlp.\2",
    r"^class_labels_classifier\.": "class_embed.",
    r"^bbox_predictor\.": "bbox_embed.",
}
# A softmax ignores its keys' bias. The first decoder layer's input is zero, so all of its values are equal.
ZERO_GRADIENT_PATTERN = r"k_proj\.bias|decoder\.layers\.0\.self_attn\.([qk]_proj|v_proj\.weight)"
# The first is enlarged and the second reduced, to 1333 pixels. Elongated images cost the least.
PREDICTION_SIZES = [(500, 110), (330, 1500)]
# No side is a multiple of the stride, and each image is padded.
TRAINING_SIZES = [(171, 100), (90, 139), (110, 75)]


def convert_tensors(tensors):
    """Gives `tensors` checkrail's names, and moves the background from the last row of the class layer to the first."""
    renamed = rename_tensors(tensors, SUBSTITUTIONS)
    return {name: tensor.roll(1, 0) if name.startswith("class_embed.") else tensor for name, tensor in renamed.items()}


def test_detections_match_transformers_and_onnx_runtime(run_checkrail, data_root, tmp_path):
    paths = write_photos(data_root, PREDICTION_SIZES, tmp_path)
    reference = DetrReference()
    expected_lists = [reference.detect(Image.open(path), 0) for path in paths]
    # The threshold leaves every image at least 5 detections.
    fifth_score = min(sorted(detection["score"] for detection in expected)[-5] for expected in expected_lists)
    detections = sum(expected_lists, [])
    min_count = sum(detection["score"] >= fifth_score for detection in detections)
    threshold = select_score_threshold(detections, min_count, min_count + 5)
    predictions = run_checkrail("predict", HUB_NAME, *paths, "--conf", threshold, "--precision", "f32", "--json")
    exported_model = ExportedModel(run_checkrail, HUB_NAME, threshold, tmp_path)
    for path, prediction, expected in zip(paths, predictions, expected_lists, strict=True):
        assert assert_same_detections(prediction["boxes"], expected, threshold) < 2e-3
        exported_model.assert_same_detections(exported_model.predict(path), prediction["boxes"])
    assert_static_export_matches(run_checkrail, HUB_NAME, paths[:2], tmp_path, TRANSFORMER_RUNTIMES, "200x150")


def test_weights_losses_and_gradients(run_checkrail, data_root, tmp_path):
    dataset = write_dataset(data_root, TRAINING_SIZES, tmp_path / "data")
    run_directory = tmp_path / "run"
    flags = ["--model", "detr-r50", "--imgsz", "100%", "--val", "none", "--steps", 0, *UNFROZEN_FLAGS]
    run_checkrail("train", dataset, *flags, "--out", run_directory)
    reference = DetrReference()
    class_indices = [reference.model.config.label2id[name] for name in CLASS_NAMES]
    reference.select_classes(class_indices)

    source = load_file(hf_hub_download(HUB_NAME, "model.safetensors"))
    actual = load_file(run_directory / "best.safetensors")
    for name, parameter in reference.model.class_labels_classifier.named_parameters():
        # checkrail fits the background's row so that it also covers the classes that the data set lacks.
        parameter.data[-1] = actual[f"class_embed.{name}"][0]
        source[f"class_labels_classifier.{name}"] = parameter.data
    expected = {name: tensor for name, tensor in source.items() if not name.endswith(".num_batches_tracked")}
    assert_equal_tensors(actual, convert_tensors(expected))
    assert_same_step(run_directory, dataset, reference, convert_tensors, ZERO_GRADIENT_PATTERN)


@pytest.mark.parametrize(("set_name", "expected"), [("raccoon", "detr-r50"), ("bccd", "auto")])
def test_auto_chooses_detr_where_it_finds_the_objects(run_checkrail, data_root, tmp_path, set_name, expected):
    dataset = tmp_path / "data"
    dataset.mkdir()
    for image in sorted((data_root / set_name).glob("*/*.jpg"))[:3]:
        shutil.copy(image, dataset)
        shutil.copy(next((data_root / set_name).glob(f"*/{image.stem}.xml")), dataset)
    output = run_checkrail("train", dataset, "--val", "none", "--epochs", 3, "--out", tmp_path / "run")
    assert "note[model-choice]" in output and "of the objects in 3 of these images" in output
    assert read_config(tmp_path / "run")["model"] == expected
