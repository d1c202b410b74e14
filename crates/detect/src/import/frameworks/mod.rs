//! The TensorFlow and Keras trainers whose weights can be imported: how their files are detected, and the conventions
//! that their models assume.

pub mod pytorch;

use checkrail_engine::Normalization;
use checkrail_weights::{KeyMapper, WeightFile, list_section_rows};
use wildmatch::WildMatch;

use crate::models::{Conventions, PaddingConvention, RcnnVariant, StrideConvention, registry};

const BACKBONE_KEY_MAP: &str = include_str!("backbone_key_map.txt");
const OD_API_SECTIONS: &[&str] = &["od-api", "slim"];

#[derive(Clone, Copy)]
pub struct SourceFramework {
    pub name: &'static str,
    /// A file is from this framework if one of its keys matches this pattern.
    signature_pattern: &'static str,
    /// The sections of the key maps that apply to its files, in order of precedence.
    key_map_sections: &'static [&'static str],
    pub conventions: Conventions,
    /// Subtracted from RGB values in `0..=255`, which are then divided by `pixel_divisor`.
    pixel_means: [f32; 3],
    pixel_divisor: f32,
    /// Whether its first layer expects BGR input.
    pub is_bgr: bool,
    /// The variant of its Faster R-CNN.
    pub variant: Option<RcnnVariant>,
}

const SLIM_RESNET: SourceFramework = SourceFramework {
    name: "TensorFlow Slim",
    signature_pattern: "*",
    key_map_sections: &["slim"],
    conventions: Conventions {
        stride_convention: StrideConvention::Caffe,
        padding: PaddingConvention::Same,
        norm_epsilon: 1e-5,
    },
    pixel_means: [123.68, 116.779, 103.939],
    pixel_divisor: 1.0,
    is_bgr: false,
    variant: None,
};
const KERAS_IMAGENET: SourceFramework = SourceFramework {
    name: "Keras",
    signature_pattern: "*",
    key_map_sections: &["keras"],
    conventions: Conventions {
        stride_convention: StrideConvention::Caffe,
        padding: PaddingConvention::Valid,
        norm_epsilon: 1e-3,
    },
    is_bgr: true,
    ..SLIM_RESNET
};
const TF_FASTER_RCNN_VGG: SourceFramework = SourceFramework {
    name: "TF Faster R-CNN",
    signature_pattern: "vgg_16/rpn_cls_score/weights",
    key_map_sections: &["tf-faster-rcnn", "slim"],
    pixel_means: [122.7717, 115.9465, 102.9801],
    is_bgr: true,
    variant: Some(RcnnVariant::TfFasterRcnn),
    ..SLIM_RESNET
};

/// The first match applies.
const TENSORFLOW_FRAMEWORKS: [SourceFramework; 6] = [
    SourceFramework {
        name: "the Object Detection API",
        signature_pattern: "FirstStageFeatureExtractor/*",
        key_map_sections: OD_API_SECTIONS,
        variant: Some(RcnnVariant::OdApi),
        ..SLIM_RESNET
    },
    SourceFramework {
        name: "TensorFlow's MobileNet",
        signature_pattern: "*MobilenetV1/*",
        key_map_sections: OD_API_SECTIONS,
        conventions: Conventions { norm_epsilon: 1e-3, ..SLIM_RESNET.conventions },
        pixel_means: [127.5; 3],
        pixel_divisor: 127.5,
        ..SLIM_RESNET
    },
    TF_FASTER_RCNN_VGG,
    SourceFramework {
        signature_pattern: "*/rpn_cls_score/weights",
        conventions: Conventions { padding: PaddingConvention::Torch, ..SLIM_RESNET.conventions },
        ..TF_FASTER_RCNN_VGG
    },
    SourceFramework {
        name: "BlitzNet",
        signature_pattern: "ssd_back/*",
        key_map_sections: &["blitznet", "slim"],
        pixel_means: [123.152, 115.903, 103.063],
        is_bgr: true,
        ..SLIM_RESNET
    },
    SLIM_RESNET,
];
const KERAS_FRAMEWORKS: [SourceFramework; 3] = [
    // Its ResNet has the layer names of Keras's, but takes RGB input and pads its max pool.
    SourceFramework {
        name: "Matterport's Mask R-CNN",
        signature_pattern: "*mrcnn_class_logits/*",
        conventions: Conventions { padding: PaddingConvention::Same, ..KERAS_IMAGENET.conventions },
        pixel_means: [123.7, 116.8, 103.9],
        is_bgr: false,
        ..KERAS_IMAGENET
    },
    // It subtracts the BGR means from RGB input, and its detectors were trained that way.
    SourceFramework {
        name: "keras-frcnn",
        signature_pattern: "*rpn_conv1/*",
        pixel_means: [103.939, 116.779, 123.68],
        is_bgr: false,
        variant: Some(RcnnVariant::KerasFrcnn),
        ..KERAS_IMAGENET
    },
    KERAS_IMAGENET,
];

impl SourceFramework {
    /// Returns `None` for a file in PyTorch's layout.
    pub fn detect(file: &WeightFile) -> Option<Self> {
        if !file.is_hwio_layout {
            return None;
        }
        let frameworks: &[Self] = if file.is_keras() { &KERAS_FRAMEWORKS } else { &TENSORFLOW_FRAMEWORKS };
        frameworks.iter().copied().find(|framework| {
            let pattern = WildMatch::new(framework.signature_pattern);
            file.tensors.keys().any(|key| pattern.matches(key))
        })
    }

    pub fn get_normalization(&self) -> Normalization {
        Normalization { mean: self.pixel_means.map(|mean| mean / 255.0), deviation: [self.pixel_divisor / 255.0; 3] }
    }
}

/// Returns the mapper for `file`, from the key maps of the backbones and of every registered model. The model is not
/// known yet, because it is inferred from the mapped names.
pub fn create_key_mapper(file: &WeightFile, framework: Option<SourceFramework>) -> KeyMapper {
    let sections = framework.map_or(&["pytorch"][..], |framework| framework.key_map_sections);
    let rows = sections.iter().flat_map(|section| {
        let key_maps = registry::list_weight_keys().map(|keys| keys.key_map).chain([BACKBONE_KEY_MAP]);
        key_maps.flat_map(move |key_map| list_section_rows(key_map, section))
    });
    KeyMapper::new(rows, file)
}

/// Whether `key`, in a TensorFlow or Keras file, is not part of a detector: optimizer state, a counter, the ImageNet
/// classifier, or the Object Detection API's unused copy of a stage.
pub fn is_ignored_tensor(key: &str) -> bool {
    const IGNORED_PATTERNS: [&str; 18] = [
        "*/Momentum",
        "*/Adam",
        "*/Adam_1",
        "*/RMSProp",
        "*/RMSProp_1",
        "*/ExponentialMovingAverage",
        "*global_step",
        "beta?_power",
        "Variable",
        "optimizer_weights/*",
        "*/mean_rgb",
        "*/logits/*",
        "*/Logits/*",
        "*/fc8/*",
        "*fc1000/*",
        "*predictions/*",
        "FirstStageFeatureExtractor/*/block4/*",
        "*_quant/*",
    ];
    matches_any(&IGNORED_PATTERNS, key)
}

/// Whether `key`, in a TensorFlow or Keras file, is in the last stage of a ResNet.
pub fn is_in_last_resnet_stage(key: &str) -> bool {
    matches_any(&["*/block4/*", "*res5?_branch*", "*bn5?_branch*"], key)
}

fn matches_any(patterns: &[&str], key: &str) -> bool {
    patterns.iter().any(|pattern| WildMatch::new(pattern).matches(key))
}
