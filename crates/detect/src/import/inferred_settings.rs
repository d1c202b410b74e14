//! What the tensors of a weight file imply about its model and that model's settings.

use checkrail_config::{Overrides, to_json_map};

use super::frameworks::pytorch;
use super::pretrained::PretrainedWeights;
use crate::models::backbone::mobilenet_v1::MOBILENET_V1;
use crate::models::backbone::resnet::RESNET50;
use crate::models::mask_head::MASK_LOGIT_LAYER;
use crate::models::set_prediction::QUERY_PROJECTION_LAYER;
use crate::models::{
    Architecture, BACKBONE_PREFIX, BackboneConfig, BackboneSpec, FamilyConfig, FasterRcnnConfig, MaskConfig,
    RcnnVariant, registry,
};
use crate::transforms::preprocess::{PreprocessConfig, SizeRounding};

const FPN_LATERAL_LAYER: &str = "backbone.fpn.inner_blocks.0.0";
const BOX_HEAD_LAYER: &str = "roi_heads.box_head.fc6";
/// MobileNet v1's last layer, and its output channels at a width multiplier of 1.
const MOBILENET_LAST_LAYER: &str = "backbone.body.blocks.4.1.conv_pw";
const MOBILENET_LAST_CHANNELS: f64 = 1024.0;
const TENSORFLOW_NORM_EPSILON: f64 = 1e-3;

impl PretrainedWeights {
    /// Whether another program wrote the file, in PyTorch's layout.
    fn is_foreign_pytorch_file(&self) -> bool {
        self.checkpoint.is_none() && self.framework.is_none()
    }

    /// Returns a noun phrase for the model in a PyTorch file, unless that is only a backbone or is unknown.
    pub(super) fn describe_pytorch_model(&self) -> Option<String> {
        self.is_foreign_pytorch_file().then(|| pytorch::describe_model(&self.file)).flatten()
    }

    /// Whether the file may be a timm model.
    pub(super) fn is_pytorch_classifier(&self) -> bool {
        self.is_foreign_pytorch_file() && self.describe_pytorch_model().is_none()
    }

    pub(super) fn is_torchvision_detector(&self) -> bool {
        self.has_layer(FPN_LATERAL_LAYER) && self.has_layer(BOX_HEAD_LAYER)
    }

    /// Whether the file has a mask head that a model can load.
    pub fn has_mask_head(&self) -> bool {
        self.has_layer(MASK_LOGIT_LAYER) || self.has_layer(QUERY_PROJECTION_LAYER)
    }

    pub(super) fn is_coco_v1(&self) -> bool {
        self.is_foreign_pytorch_file() && self.infer_backbone() == Some(RESNET50) && pytorch::is_coco_v1(&self.file)
    }

    /// Returns the number of classes, without the background.
    pub(super) fn infer_class_count(&self) -> Option<usize> {
        let get_output_channels = |layer: &str| self.get_output_channels(layer);
        match (&self.detector, self.get_settings()) {
            (Some(detector), _) => detector.output_count.checked_sub(detector.has_spare_output.into()),
            (_, Some(settings)) => (settings.architecture.family.get_weight_keys().count_classes)(&get_output_channels),
            _ => registry::count_file_classes(&get_output_channels),
        }
    }

    /// Whether the file has the class layer of a model of `family`.
    pub(super) fn holds_detector(&self, family: &FamilyConfig) -> bool {
        (family.get_weight_keys().count_classes)(&|layer| self.get_output_channels(layer)).is_some()
    }

    pub fn infer_backbone(&self) -> Option<BackboneSpec> {
        let has_layer = |layer: &str| self.has_layer(&format!("{BACKBONE_PREFIX}{layer}"));
        BackboneSpec::list_all()
            .find(|backbone| has_layer(backbone.signature.present_layer) && !has_layer(backbone.signature.absent_layer))
    }

    /// Returns the named model that matches a whole detector from another framework.
    pub fn infer_model_name(&self) -> Option<&'static str> {
        if let Some(detector) = &self.detector {
            return Some(detector.model_name);
        }
        let backbone = self.infer_backbone()?;
        registry::identify_model(|layer| self.has_layer(layer)).or_else(|| {
            self.framework?.variant?;
            Some(match backbone.name {
                "vgg16" => "frcnn-vgg16",
                "resnet101" => "frcnn-r101-c4",
                "resnet152" => "frcnn-r152-c4",
                _ => "frcnn-r50-c4",
            })
        })
    }

    /// Returns the preprocessing of a checkpoint or of a torchvision detector.
    pub fn infer_input(&self) -> Option<PreprocessConfig> {
        match self.get_settings() {
            Some(settings) => Some(settings.input.clone()),
            None => self
                .is_torchvision_detector()
                .then(|| PreprocessConfig { imgsz_floor: SizeRounding::Floor, ..PreprocessConfig::default() }),
        }
    }

    /// Returns the architecture of a checkpoint, or that of a torchvision detector with `backbone_config`.
    pub fn infer_architecture(&self, backbone_config: &BackboneConfig) -> Option<Architecture> {
        if let Some(settings) = self.get_settings() {
            return Some(settings.architecture.clone());
        }
        let family = FamilyConfig::FasterRcnn(FasterRcnnConfig {
            fpn_channels: self.get_output_channels(FPN_LATERAL_LAYER)?,
            box_head_dim: self.get_output_channels(BOX_HEAD_LAYER)?,
            ..FasterRcnnConfig::default()
        });
        let mask_config = MaskConfig { instance_masks: self.has_mask_head(), ..MaskConfig::default() };
        Some(Architecture { backbone_config: backbone_config.clone(), mask_config, family, ..Architecture::default() })
    }

    /// Returns the settings that the file's backbone needs in any model.
    pub fn infer_backbone_config(&self) -> Overrides {
        let mut values = serde_json::Map::new();
        if let Some(settings) = self.get_settings() {
            values.extend(to_json_map(&settings.architecture.backbone_config.conventions));
            values.extend(to_json_map(&settings.input.normalization));
        } else if let Some(framework) = &self.framework {
            values.extend(to_json_map(&framework.conventions));
            values.extend(to_json_map(&framework.get_normalization()));
        } else {
            let declared = self.timm_config.as_ref().and_then(|config| config.normalization);
            values.extend(to_json_map(&declared.or_else(|| self.infer_backbone()?.normalization)));
        }
        let declared_normalization = self.detector.as_ref().map(|detector| detector.normalization.clone());
        let mut overrides = Overrides::from(values).merge(declared_normalization.unwrap_or_default());
        if self.infer_input().is_some_and(|input| input.imgsz_floor == SizeRounding::Floor) {
            overrides.set("imgsz_floor", true);
        }
        if self.is_coco_v1() {
            overrides.set("norm_epsilon", 0.0);
        }
        // timm's ports of TensorFlow's weights have the tensors of its own models.
        if self.timm_config.as_ref().is_some_and(|config| config.architecture.starts_with("tf_")) {
            overrides.set("padding", "same").set("norm_epsilon", TENSORFLOW_NORM_EPSILON);
        }
        if self.infer_backbone() == Some(MOBILENET_V1)
            && let Some(channels) = self.get_output_channels(MOBILENET_LAST_LAYER)
        {
            overrides.set("width_factor", channels as f64 / MOBILENET_LAST_CHANNELS);
        }
        overrides
    }

    /// Returns the variant of a Faster R-CNN without an FPN.
    pub fn infer_variant(&self) -> Option<RcnnVariant> {
        match self.get_settings().map(|settings| &settings.architecture.family) {
            Some(FamilyConfig::FasterRcnn(config)) => config.get_c4_variant(),
            _ => self.framework?.variant,
        }
    }

    /// Returns the settings that the layers after the backbone imply, for the model that
    /// [`infer_model_name`](Self::infer_model_name) names.
    pub fn infer_head_config(&self) -> Overrides {
        let mut overrides = self.detector.as_ref().map(|detector| detector.settings.clone()).unwrap_or_default();
        if self.has_layer("neck.up.6.conv1") {
            overrides.set("stride4", self.has_layer("neck.up.1.conv1"));
        }
        if self.has_layer("neck.extra.0.conv1")
            && let Some(predictor) = self.find_tensor("head.logits.0.weight")
        {
            let kernel_axis = if self.file.is_hwio_layout { 0 } else { 2 };
            overrides.set("predictor_kernel", predictor.shape.get(kernel_axis).copied());
        }
        // TF Faster R-CNN's COCO models have a fourth, smaller anchor size for each of the 3 aspect ratios.
        if self.infer_variant() == Some(RcnnVariant::TfFasterRcnn)
            && self.get_output_channels("rpn.head.cls_logits") == Some(12)
        {
            overrides.set("anchor_sizes", vec![vec![64, 128, 256, 512]]);
        }
        overrides
    }
}
