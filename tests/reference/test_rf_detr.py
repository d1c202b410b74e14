"""RF-DETR has the detections, losses, gradients and parameter groups of the rfdetr package and of transformers.

The checkpoints are written by those references, with random weights or with facebook/dinov2-small's in the ViT.
"""

import re

import pytest
import torch
from exported_model import ExportedModel
from huggingface_hub import hf_hub_download
from models.rf_detr_package import RfDetrPackageReference, create_config
from models.rf_detr_transformers import RfDetrTransformersReference, write_random_checkpoint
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
from transformers import Dinov2Model
from transformers.core_model_loading import revert_weight_conversion

DINOV2_HUB_NAME = "facebook/dinov2-small"
# From the package's names, which transformers' files have too, to checkrail's.
SUBSTITUTIONS = {
    r"^backbone\.0\.encoder\.encoder\.": "backbone.body.",
    r"embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"embeddings\.position_embeddings": "pos_embed",
    r"embeddings\.(\w+_token)": r"\1",
    r"encoder\.layer\.": "blocks.",
    r"attention\.attention\.": "attn.",
    r"attention\.output\.dense": "attn.proj",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"body\.layernorm": "body.norm",
    r"^backbone\.0\.projector\.stages\.0\.0\.": "projector.",
    r"^backbone\.0\.projector\.stages\.0\.1\.": "projector.norm.",
    r"\.bn\.": ".norm.",
    r"^transformer\.": "",
    r"^(decoder\..*)out_proj": r"\1o_proj",
    r"^(decoder\..*)linear(\d)": r"\1mlp.fc\2",
    r"^(decoder\..*)norm1": r"\1self_attn_layer_norm",
    r"^(decoder\..*)norm2": r"\1cross_attn_layer_norm",
    r"^(decoder\..*)norm3": r"\1final_layer_norm",
}
# A softmax ignores its keys' bias.
ZERO_GRADIENT_PATTERN = r"k_proj\.bias"
# Detection reads neither the token for masked patches nor the table of keypoints.
UNUSED_TENSOR_PATTERN = r"mask_token|_kp_active_mask"
# Each of the 13 groups has this many queries, so that a small image has more tokens than that.
QUERY_COUNT = 20


def convert_tensors(tensors):
    """Gives `tensors` checkrail's names and layouts, and drops those that it does not read."""
    renamed = rename_tensors(tensors, SUBSTITUTIONS)
    converted = {}
    for name, tensor in renamed.items():
        if re.search(rf"{UNUSED_TENSOR_PATTERN}|attn\.(key|value)\.", name):
            continue
        if ".attn.query." in name:
            parts = [renamed[name.replace("query", part)] for part in ("query", "key", "value")]
            converted[name.replace("query", "qkv")] = torch.cat(parts)
        elif ".in_proj_" in name:
            for part, rows in zip("qkv", tensor.chunk(3), strict=True):
                converted[name.replace("in_proj_", f"{part}_proj.")] = rows
        elif "class_embed." in name:
            converted[name] = tensor[: len(CLASS_NAMES)]
        else:
            converted[name] = tensor.squeeze() if name.endswith(("cls_token", "pos_embed")) else tensor
    return converted


def assert_loaded_completely(run_directory, source, size, prefix=""):
    """The run's tensors whose names start with `prefix` must be those of `source`, a reference's checkpoint."""
    expected = convert_tensors(source)
    if size == "base":
        # Its last feature map is the output of the block before this one.
        expected = {name: tensor for name, tensor in expected.items() if ".blocks.11." not in name}
    actual = load_file(run_directory / "best.safetensors")
    assert_equal_tensors({name: tensor for name, tensor in actual.items() if name.startswith(prefix)}, expected)


def train_from_checkpoint(run_checkrail, checkpoint, dataset, run_directory, *flags):
    flags = ["--weights", checkpoint, "--val", "none", *UNFROZEN_FLAGS, *flags]
    run_checkrail("train", dataset, *flags, "--out", run_directory)
    return run_directory


def assert_same_predictions(run_checkrail, checkpoint, reference, paths):
    """Compares `predict` with `reference` on the first of `paths`, and with ONNX Runtime on all of them."""
    expected = reference.detect(Image.open(paths[0]), 1e-3)
    threshold = select_score_threshold(expected, 10, 15)
    predictions = run_checkrail("predict", checkpoint, *paths, "--conf", threshold, "--precision", "f32", "--json")
    assert assert_same_detections(predictions[0]["boxes"], expected, threshold) < 1e-3
    exported_model = ExportedModel(run_checkrail, checkpoint, threshold, paths[0].parent)
    for path, prediction in zip(paths, predictions, strict=True):
        assert prediction["boxes"]
        exported_model.assert_same_detections(exported_model.predict(path), prediction["boxes"])


def test_the_package_with_dinov2_weights_on_a_padded_batch(run_checkrail, data_root, tmp_path):
    """`base` keeps DINOv2's 37x37 position embeddings, so they are interpolated. checkrail's RF-DETR does not mask
    padding, so the package gets the padded images as whole ones."""
    reference = RfDetrPackageReference("base", CLASS_NAMES, resolution=112, num_queries=QUERY_COUNT)
    reference.randomize(keeps_vit=True)
    checkpoint = tmp_path / "checkpoint.pth"
    reference.save_checkpoint(checkpoint)
    paths = write_photos(data_root, [(112, 112), (333, 250)], tmp_path / "photos")
    assert_same_predictions(run_checkrail, checkpoint, reference, paths)
    assert_static_export_matches(run_checkrail, checkpoint, paths, tmp_path, TRANSFORMER_RUNTIMES)

    dataset = write_dataset(data_root, [(168, 112), (112, 112), (112, 56)], tmp_path / "data")
    run_directory = train_from_checkpoint(run_checkrail, checkpoint, dataset, tmp_path / "run", "--steps", 0)
    assert_loaded_completely(run_directory, reference.model.state_dict(), "base")
    assert_same_step(run_directory, dataset, reference, convert_tensors, ZERO_GRADIENT_PATTERN, masks_padding=False)


def test_transformers_with_random_weights(run_checkrail, data_root, tmp_path):
    checkpoint = tmp_path / "checkpoint"
    write_random_checkpoint(create_config("nano", resolution=96, num_queries=QUERY_COUNT), CLASS_NAMES, checkpoint)
    reference = RfDetrTransformersReference(checkpoint)
    paths = write_photos(data_root, [(96, 96), (61, 200)], tmp_path / "photos")
    assert_same_predictions(run_checkrail, checkpoint, reference, paths)

    dataset = write_dataset(data_root, [(96, 96)] * 3, tmp_path / "data")
    run_directory = train_from_checkpoint(run_checkrail, checkpoint, dataset, tmp_path / "run", "--steps", 0)
    assert_loaded_completely(run_directory, load_file(checkpoint / "model.safetensors"), "nano")

    def convert_gradients(gradients):
        return convert_tensors(revert_weight_conversion(reference.model, gradients))

    assert_same_step(run_directory, dataset, reference, convert_gradients, ZERO_GRADIENT_PATTERN)


@pytest.mark.parametrize(
    "size", ["nano", "small", "medium", "base", "seg-nano", "seg-small", "seg-medium", "seg-large"]
)
def test_each_size_has_the_architecture_of_the_package(run_checkrail, data_root, tmp_path, size):
    reference = RfDetrPackageReference(size, CLASS_NAMES)
    reference.randomize()
    checkpoint = tmp_path / "checkpoint.pth"
    reference.save_checkpoint(checkpoint)
    dataset = write_dataset(data_root, [(64, 64)] * 3, tmp_path / "data")
    flags = ["--model", f"rf-detr-{size}", "--steps", 0]
    run_directory = train_from_checkpoint(run_checkrail, checkpoint, dataset, tmp_path / "run", *flags)
    assert_loaded_completely(run_directory, reference.model.state_dict(), size)
    settings = read_config(run_directory)
    config = reference.config
    assert settings["imgsz"] == f"{config.resolution}x{config.resolution}"
    assert (settings["windows"], settings["tapped_blocks"]) == (config.num_windows, config.out_feature_indexes)
    recipe = reference.train_config
    assert (settings["weight_decay"], settings["clip_norm"]) == pytest.approx(
        (recipe.weight_decay, recipe.clip_max_norm)
    )


def test_parameter_groups_match_the_package(run_checkrail, data_root, tmp_path):
    """AdamW's first step subtracts `learning_rate * (sign(gradient) + weight_decay * weight)` from each weight."""
    # Multiplies the weight decay, so that its term is far above f32's rounding error.
    decay_scale = 10_000
    reference = RfDetrPackageReference("nano", CLASS_NAMES, resolution=96, num_queries=QUERY_COUNT)
    reference.randomize()
    checkpoint = tmp_path / "checkpoint.pth"
    reference.save_checkpoint(checkpoint)
    dataset = write_dataset(data_root, [(96, 96)] * 3, tmp_path / "data")
    weight_decay = decay_scale * reference.train_config.weight_decay
    settings = [f"weight_decay={weight_decay}", "epsilon=1e-13", "clip_norm=none", "steps=1", "averaging=0", "zoom=1"]
    flags = [f"--set={setting}" for setting in settings]
    run_directory = train_from_checkpoint(run_checkrail, checkpoint, dataset, tmp_path / "run", *flags)
    updated_weights = load_file(run_directory / "last.safetensors")

    initial_weights = dict(reference.model.state_dict())
    hyperparameters = reference.get_hyperparameters()
    learning_rates, weight_decays = (
        convert_tensors(
            {
                name: torch.tensor(getattr(values, field)).expand_as(initial_weights[name])
                for name, values in hyperparameters.items()
            }
        )
        for field in ("learning_rate", "weight_decay")
    )
    for name, weight in convert_tensors(initial_weights).items():
        if re.search(ZERO_GRADIENT_PATTERN, name):
            continue
        signs = (weight - updated_weights[name]) / learning_rates[name] - decay_scale * weight_decays[name] * weight
        assert signs.round().abs().max() == 1, name
        tolerance = 1e-3 + 2 * torch.finfo().eps * weight.abs() / learning_rates[name]
        # `epsilon` shortens the step of a tiny gradient, such as that of a key's bias: a third of `qkv.bias`.
        min_fraction = 0.66 if name.endswith("qkv.bias") else 0.99
        assert ((signs - signs.round()).abs() < tolerance).float().mean() > min_fraction, name


def test_the_vit_without_windows_is_dinov2(run_checkrail, data_root, tmp_path):
    """The reference's decoder reads the features of transformers' `Dinov2Model`. At DINOv2's own size of 518 pixels, no
    position is interpolated."""
    reference = RfDetrPackageReference("base", CLASS_NAMES, resolution=518, num_windows=1, num_queries=QUERY_COUNT)
    reference.randomize(keeps_vit=True)
    checkpoint = tmp_path / "checkpoint.pth"
    reference.save_checkpoint(checkpoint)
    dinov2 = Dinov2Model.from_pretrained(DINOV2_HUB_NAME)

    def compute_feature_maps(pixels):
        states = dinov2(pixels, output_hidden_states=True).hidden_states
        tapped_states = [dinov2.layernorm(states[index]) for index in reference.config.out_feature_indexes]
        return [state[:, 1:].mT.unflatten(2, (37, 37)) for state in tapped_states]

    reference.model.backbone[0].encoder.forward = compute_feature_maps
    [path] = write_photos(data_root, [(518, 518)], tmp_path)
    expected = reference.detect(Image.open(path), 1e-3)
    threshold = select_score_threshold(expected, 10, 15)
    [prediction] = run_checkrail("predict", checkpoint, path, "--conf", threshold, "--precision", "f32", "--json")
    assert assert_same_detections(prediction["boxes"], expected, threshold) < 1e-4


def test_dinov2_loads_from_the_hub(run_checkrail, data_root, tmp_path):
    dataset = write_dataset(data_root, [(56, 56)] * 3, tmp_path / "data")
    flags = ["--model", "rf-detr-base", "--imgsz", "56x56", "--steps", 0]
    run_directory = train_from_checkpoint(run_checkrail, DINOV2_HUB_NAME, dataset, tmp_path / "run", *flags)
    source = load_file(hf_hub_download(DINOV2_HUB_NAME, "model.safetensors"))
    source = {f"backbone.0.encoder.encoder.{name}": tensor for name, tensor in source.items()}
    assert_loaded_completely(run_directory, source, "base", prefix="backbone.")
