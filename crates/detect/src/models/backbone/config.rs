//! The settings of the backbone.

use checkrail_config::{ensure_setting, settings};
use checkrail_findings::Result;
use serde::{Deserialize, Serialize};

use super::BackboneSpec;
use super::resnet::RESNET18;

/// Which convolution of a bottleneck block has the stride.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum StrideConvention {
    /// The 3x3 convolution.
    Torchvision,
    /// The first 1x1 convolution. TensorFlow Slim's ResNet computes the same function.
    Caffe,
}

/// The padding of max pools, and of MobileNet's strided convolutions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PaddingConvention {
    Torch,
    /// TensorFlow's `SAME`.
    Same,
    /// As `Torch`, but ResNet's max pool has no padding.
    Valid,
}

settings! {
    /// The hyperparameters that pretrained weights depend on, and that their shapes do not determine.
    #[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
    pub struct Conventions {
        /// Which convolution of a bottleneck block has the stride.
        #[serde(rename = "strides")]
        pub stride_convention: StrideConvention,
        /// The padding of max pools, and of MobileNet's strided convolutions.
        pub padding: PaddingConvention,
        /// The epsilon of every batch norm.
        #[setting(range = 0.0..=1.0)]
        pub norm_epsilon: f32,
    }
}

impl Conventions {
    pub const TORCH: Self = Self {
        stride_convention: StrideConvention::Torchvision,
        padding: PaddingConvention::Torch,
        norm_epsilon: 1e-5,
    };

    pub fn has_same_padding(&self) -> bool {
        self.padding == PaddingConvention::Same
    }
}

settings! {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    pub struct BackboneConfig {
        /// The name of the backbone.
        #[setting(term = "backbone")]
        #[serde(rename = "backbone")]
        pub spec: BackboneSpec = RESNET18,
        /// The last stage that runs on the whole image.
        #[setting(range = 2..=5)]
        #[serde(rename = "deepest_stage")]
        pub last_stage: usize = 5,
        /// The number of stages, from the stem on, that are not trained.
        #[setting(range = 0..=5)]
        pub frozen_stages: usize = 2,
        /// Whether the batch norms of trainable stages are in training mode. Otherwise they are frozen.
        #[serde(rename = "train_norms")]
        pub train_batch_norm: bool = false,
        /// Replaces the stride of a ResNet's stage 4 with dilation, so that its output has stride 8.
        #[serde(rename = "dilate")]
        pub dilate_stage4: bool = false,
        /// Multiplies MobileNet's channel counts.
        #[setting(range = 0.01..=4.0)]
        #[serde(rename = "width_factor")]
        pub width_multiplier: f32 = 1.0,
        /// The minimum channel count of a MobileNet layer after the width multiplier.
        #[setting(range = 1..=1024)]
        #[serde(rename = "least_width")]
        pub min_channels: usize = 16,
        #[serde(flatten)]
        pub conventions: Conventions = Conventions::TORCH,
    }
}

impl BackboneConfig {
    pub fn from_spec(spec: BackboneSpec) -> Self {
        Self { spec, ..Self::default() }
    }

    /// Returns this config with every stage and batch norm trainable.
    pub fn into_unfrozen(self) -> Self {
        Self { frozen_stages: 0, train_batch_norm: true, ..self }
    }

    /// Checks the rules between settings.
    pub(in crate::models) fn check(&self) -> Result<()> {
        let BackboneSpec { name, stage_count, resnet, .. } = self.spec;
        ensure_setting(
            self.last_stage <= stage_count,
            "deepest_stage",
            format!("must be in 2..={stage_count} for {name}, got {}", self.last_stage),
        )?;
        ensure_setting(!self.dilate_stage4 || resnet.is_some(), "dilate", format!("requires a ResNet, got {name}"))?;
        // The variance of a batch can be 0, so only a frozen batch norm can have an epsilon of 0.
        let epsilon = self.conventions.norm_epsilon;
        ensure_setting(
            !self.train_batch_norm || epsilon >= 1e-12,
            "norm_epsilon",
            format!("must be at least 1e-12 with `train_norms`=true, got {epsilon}"),
        )
    }

    pub(in crate::models) fn apply_width_multiplier(&self, channels: usize) -> usize {
        ((channels as f32 * self.width_multiplier) as usize).max(self.min_channels)
    }
}
