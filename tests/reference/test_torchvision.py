"""The same numbers as torchvision's Faster R-CNN, from the same weights, sampled anchors and RoIs."""

from pathlib import Path

import pytest
import torch
from gradient_comparison import ReluMaskOverride, compute_max_relative_error, decode_target_masks, dump_step
from models.faster_rcnn_fpn import load_faster_rcnn_fpn
from PIL import Image
from resized_samples import write_resized_sample
from torchvision.io import decode_image

TORCHVISION_LOSS_NAMES = {
    "rpn_class": "loss_objectness",
    "rpn_box": "loss_rpn_box_reg",
    "class": "loss_classifier",
    "box": "loss_box_reg",
}
# The width and height of the training images, by ResNet depth. The larger has RoIs on more pyramid levels.
IMAGE_SIZES = {18: (640, 480), 50: (320, 240)}
CPU_FLAGS = Path("/proc/cpuinfo").read_text().split()
INSTRUCTION_SETS = [
    name for name, flag in {"avx512": "avx512f", "avx2": "avx2", "neon": "asimd"}.items() if flag in CPU_FLAGS
]


@pytest.fixture(scope="module")
def datasets(data_root, tmp_path_factory):
    """For each ResNet depth, a directory with two images of its size."""
    directories = {depth: tmp_path_factory.mktemp("dataset") for depth in IMAGE_SIZES}
    for depth, directory in directories.items():
        for name in ("BloodImage_00001", "BloodImage_00003"):
            write_resized_sample(data_root / "bccd", name, IMAGE_SIZES[depth], directory / name)
    return directories


def get_reduced_precision():
    """Returns the precision other than f32 that this CPU supports, or None."""
    if "avx512_bf16" in CPU_FLAGS:
        return "bf16"
    return "int16" if "vaes" in CPU_FLAGS or "avx512_vnni" in CPU_FLAGS else None


def compute_torchvision_losses(model, dataset, step, is_f32=True):
    """torchvision matches and encodes the boxes itself; only its two random samplers are replaced by `step`'s."""
    sampled_rois = [torch.tensor([roi["rect"] for roi in image_rois]) for image_rois in step.samples["rois"]]

    def replay_anchor_sampling(labels):
        positive_masks = [torch.zeros_like(image_labels, dtype=torch.uint8) for image_labels in labels]
        negative_masks = [torch.zeros_like(image_labels, dtype=torch.uint8) for image_labels in labels]
        for image_index, anchors in enumerate(step.samples["anchors"]):
            assert len(anchors) == 256
            for anchor in anchors:
                is_positive = anchor["target_index"] is not None
                assert labels[image_index][anchor["index"]] == is_positive
                (positive_masks if is_positive else negative_masks)[image_index][anchor["index"]] = 1
        return positive_masks, negative_masks

    def replay_roi_sampling(proposals, gt_boxes):
        for rois, image_proposals, image_gt_boxes in zip(sampled_rois, proposals, gt_boxes, strict=True):
            distances = torch.cdist(rois, torch.cat([image_proposals, image_gt_boxes]), p=torch.inf).amin(1)
            # Rounding error can reorder the scores at the top-k boundary, or move an IoU across the NMS threshold.
            assert len(rois) == 512 and (not is_f32 or (distances < 0.1).float().mean() > 0.98)
        return sampled_rois

    model.rpn.fg_bg_sampler = replay_anchor_sampling
    model.roi_heads.add_gt_proposals = replay_roi_sampling
    model.roi_heads.subsample = lambda labels: [torch.arange(len(image_labels)) for image_labels in labels]
    images = [decode_image(path) / 255 for path in sorted(dataset.glob("*.png"))]
    targets = [
        {"boxes": torch.tensor(target["boxes"]), "labels": torch.tensor(target["classes"]) + 1}
        | ({"masks": decode_target_masks(target)} if target["masks"] else {})
        for target in step.targets
    ]
    return model.train()(images, targets)


def get_gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


def predict_with_checkrail(run_checkrail, run_directory, image_path):
    [prediction] = run_checkrail("predict", run_directory, image_path, "--conf", 0.05, "--precision", "f32", "--json")
    return prediction["boxes"]


def predict_with_torchvision(model, image_path):
    with torch.no_grad():
        [output] = model.eval()([decode_image(image_path) / 255])
    return output


def find_nearest_boxes(actual, expected):
    """Returns the distance to, and the index of, torchvision's nearest box for each of checkrail's detections."""
    return torch.cdist(torch.tensor([detection["box"] for detection in actual]), expected["boxes"], p=torch.inf).min(1)


def assert_same_detections(actual, expected):
    assert len(actual) == len(expected["boxes"]) >= 10
    distances, nearest_indices = find_nearest_boxes(actual, expected)
    print(f"{len(distances)} detections within {distances.max():.1e} px")
    assert distances.max() < 0.1
    labels = [["", "Platelets", "RBC", "WBC"][label] for label in expected["labels"][nearest_indices]]
    assert [detection["label"] for detection in actual] == labels
    scores = expected["scores"][nearest_indices].tolist()
    assert [detection["score"] for detection in actual] == pytest.approx(scores, abs=1e-3)


def save_image(pixels, path):
    Image.fromarray(pixels.clamp(max=255).byte().permute(1, 2, 0).numpy()).save(path)


@pytest.mark.parametrize(
    ("depth", "instruction_set"), [*((18, name) for name in INSTRUCTION_SETS), (50, INSTRUCTION_SETS[0])]
)
def test_losses_and_gradients(get_trained_run, datasets, tmp_path, depth, instruction_set):
    run_directory = get_trained_run(depth)
    dataset = datasets[depth]
    step = dump_step(run_directory, dataset, tmp_path / "step", "precision=f32", f"instructions={instruction_set}")
    model = load_faster_rcnn_fpn(f"resnet{depth}", run_directory / "best.safetensors", *sorted(IMAGE_SIZES[depth]))
    with torch.no_grad():
        losses = compute_torchvision_losses(model, dataset, step)
    loss_error = max(
        abs(step.losses[name] / losses[torchvision_name].item() - 1)
        for name, torchvision_name in TORCHVISION_LOSS_NAMES.items()
    )
    with ReluMaskOverride(step.relu_outputs) as override:
        sum(compute_torchvision_losses(model, dataset, step).values()).backward()
    gradient_error, parameter_name = compute_max_relative_error(step.gradients, get_gradients(model))
    print(f"losses within {loss_error:.1e}; {len(step.gradients)} gradients within {gradient_error:.1e}")
    print(f"{override.sign_flip_count} ReLU sign flips")
    assert loss_error < 1e-3
    assert gradient_error < 1e-3, parameter_name


if get_reduced_precision():

    @pytest.mark.parametrize("depth", [18, 50])
    def test_reduced_precision_gradients_approximate_f32(get_trained_run, datasets, tmp_path, depth):
        """Reduced precision reorders proposals, and so changes the sample. torchvision takes that sample, in f32."""
        run_directory = get_trained_run(depth)
        dataset = datasets[depth]
        step = dump_step(run_directory, dataset, tmp_path / "step", f"precision={get_reduced_precision()}")
        model = load_faster_rcnn_fpn(f"resnet{depth}", run_directory / "best.safetensors", *sorted(IMAGE_SIZES[depth]))
        sum(compute_torchvision_losses(model, dataset, step, is_f32=False).values()).backward()
        gradients = get_gradients(model)
        expected = torch.cat([gradient.flatten().double() for gradient in gradients.values()])
        actual = torch.cat([step.gradients[name].flatten().double() for name in gradients])
        similarity = torch.cosine_similarity(expected, actual, 0).item()
        print(f"cosine similarity {similarity:.4f}")
        assert similarity >= 0.99


@pytest.mark.parametrize("depth", [18, 50])
def test_detections(run_checkrail, get_trained_run, datasets, tmp_path, depth):
    run_directory = get_trained_run(depth)
    image_path = tmp_path / "small.png"
    Image.open(datasets[18] / "BloodImage_00001.png").resize((320, 240)).save(image_path)
    model = load_faster_rcnn_fpn(f"resnet{depth}", run_directory / "best.safetensors", 240, 320)
    actual = predict_with_checkrail(run_checkrail, run_directory, image_path)
    assert_same_detections(actual, predict_with_torchvision(model, image_path))


def test_zero_steps_keep_torchvision_predictions(run_checkrail, get_trained_run, datasets, tmp_path):
    dataset = datasets[18]
    run_directory = tmp_path / "run"
    model = load_faster_rcnn_fpn("resnet18", get_trained_run(18) / "best.safetensors", 800, 1333)
    torch.save(model.state_dict(), tmp_path / "model.pth")
    flags = ["--weights", tmp_path / "model.pth", "--set", 'weight_classes=["Platelets", "RBC", "WBC"]']
    run_checkrail("train", dataset, *flags, "--steps", 0, "--out", run_directory)
    # torchvision does not resize an image of this size, so both sides get the same pixels.
    image_path = tmp_path / "mosaic.png"
    tile = decode_image(dataset / "BloodImage_00001.png")[:, ::2, ::2]
    pixels = tile.repeat(1, 4, 3)[:, :800, :900] + torch.randint(4, (3, 800, 900), generator=torch.manual_seed(0))
    save_image(pixels, image_path)
    actual = predict_with_checkrail(run_checkrail, run_directory, image_path)
    assert_same_detections(actual, predict_with_torchvision(model, image_path))

    # This one is enlarged to 1066.67 pixels, which torchvision rounds down. Only checkrail rounds the pixels to 8 bits.
    save_image(pixels[:, :480, :640], image_path)
    actual = predict_with_checkrail(run_checkrail, run_directory, image_path)
    distances = find_nearest_boxes(actual, predict_with_torchvision(model, image_path)).values
    print(f"enlarged: median {distances.median():.3f} px, {(distances < 1).float().mean():.0%} within 1 px")
    assert len(distances) >= 10 and distances.median() < 0.1
