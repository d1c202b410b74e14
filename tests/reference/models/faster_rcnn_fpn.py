"""torchvision's Faster R-CNN FPN, and its Mask R-CNN for a checkpoint with a mask head."""

from pathlib import Path

from safetensors.torch import load_file
from torchvision.models.detection import FasterRCNN, MaskRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone


def load_faster_rcnn_fpn(backbone_name: str, checkpoint: Path, min_size: int, max_size: int) -> FasterRCNN:
    """Returns the model with frozen batch norms, three trainable stages and the weights of `checkpoint`."""
    state = load_file(checkpoint)
    class_count = len(state["roi_heads.box_predictor.cls_score.bias"])
    backbone = resnet_fpn_backbone(backbone_name=backbone_name, weights=None, trainable_layers=3)
    model_type = MaskRCNN if "roi_heads.mask_head.0.0.weight" in state else FasterRCNN
    model = model_type(backbone, num_classes=class_count, min_size=min_size, max_size=max_size)
    model.load_state_dict(state)
    return model
